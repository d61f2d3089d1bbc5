"""The real language model, and the environment that `make peers` builds to judge it by."""

import json
import subprocess

from motorpool.engine.importing import import_checkpoint

from .processes import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON = ROOT / "build" / "peers" / "bin" / "python"


def smollm2():
    if not (folder := ROOT / "build" / "smollm2").exists():
        import_checkpoint(MODEL, folder)
    return folder


def python(*arguments, **options):
    done = subprocess.run([PYTHON, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def call(function, **arguments):
    """Runs a function of benchmarks/peer.py."""
    given = json.dumps(arguments, default=str)
    return json.loads(python("-P", ROOT / "benchmarks" / "peer.py", function, input=given))
