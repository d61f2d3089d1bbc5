"""LeRobot checkpoints. Only the modules of this package import torch."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....core.errors import InvalidInputError, MotorpoolError, PolicyError, listed
from ..source import Source

POLICY_TYPES = ("act", "diffusion", "smolvla")

_AS_IT_IS = """Any other runs as it is, in PyTorch. Put this in my_policy.py:

    def make():
        policy = ...  # Load it.
        return lambda observations: ...  # From a dict of [rows, ...] arrays, [rows, ...] actions.

Then run `motorpool serve my_policy:make`. examples/lerobot in motorpool's source is a whole one."""


def write_bundle(
    source: Source, config: dict[str, Any], out: Path, *, cameras: Sequence[str]
) -> None:
    if (kind := config["type"]) not in POLICY_TYPES:
        raise PolicyError(
            f"LeRobot's {str(kind)[:40]!r} can't be imported: {listed(POLICY_TYPES)} can. "
            + _AS_IT_IS
        )
    if cameras and kind != "smolvla":
        raise InvalidInputError(f"--camera is for SmolVLA: {kind} needs all of its cameras")
    try:
        from .proof import seal
        from .trained import Trained

        exporter = importlib.import_module(f"{__name__}.{kind}")
    except ModuleNotFoundError as error:
        raise PolicyError(
            f"importing from LeRobot needs {error.name}. "
            "Install motorpool with the `export` extra, on Python 3.12 or later"
        ) from error
    folder = source.fetch("*.json", "*.safetensors")
    with contextlib.redirect_stdout(sys.stderr):  # LeRobot and the exporter both print.
        try:
            trained = Trained(folder, cameras)
            manifest = exporter.export(trained, out) | {"profile": {"source": source.origin}}
            seal(trained, manifest, out)
        except (MotorpoolError, OSError):
            raise
        except Exception as error:
            raise PolicyError(f"{folder} can't be exported: {error!r:.1000}") from error
