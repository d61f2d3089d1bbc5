"""The real language models, and the environments of the packages that motorpool is judged by."""

import json
import subprocess

from motorpool.engine.importing import import_checkpoint

from .processes import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXPORT_PYTHON = ROOT / "build" / "export" / "bin" / "python"


def interpreter(peer):
    """Of the environment that make builds from benchmarks/requirements/PEER.txt."""
    return ROOT / "build" / "peers" / peer / "bin" / "python"


def smollm2():
    return _imported(MODEL, "smollm2")


def smolvlm():
    return _imported(SMOLVLM, "smolvlm")


def _imported(model, name):
    if not (folder := ROOT / "build" / name).exists():
        import_checkpoint(model, folder)
    return folder


def as_policy(model, folder, declarations):
    """A bundle that makes a policy of an imported model, whose files it links to."""
    for file in model.iterdir():
        if file.name not in ("policy.toml", "profile.json"):
            (folder / file.name).symlink_to(file)
    (folder / "policy.toml").write_text((model / "policy.toml").read_text() + declarations)
    return folder


def python(*arguments, **options):
    done = subprocess.run(
        [interpreter("language"), *arguments], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def call(function, **arguments):
    """Runs a function of benchmarks/language_peer.py."""
    given = json.dumps(arguments, default=str)
    return json.loads(python("-P", ROOT / "benchmarks" / "language_peer.py", function, input=given))
