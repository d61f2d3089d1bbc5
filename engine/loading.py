"""From what an operator names to a policy that is proven, warm and ready to serve."""

import contextlib
import glob
from collections.abc import Generator
from pathlib import Path
from typing import Literal, TypeAlias

from ..core.errors import PolicyError
from ..core.machine import has_nvidia_card
from ..core.mock import MockModel
from ..core.model import RuntimeModel

DeviceChoice: TypeAlias = Literal["auto", "cpu", "cuda"]

HEAVY_BYTES = 2**24
"""From this size, threads work within each op. Below it they take whole rows, which keeps every
row's bits the same in any batch. It goes by size, since a timing could flip between two runs."""


def load_policy(source: str | Path, *, device: DeviceChoice = "auto") -> RuntimeModel:
    """Loads an .onnx file, a bundle's folder, `module:factory` or `mock`. Raises PolicyError.

    A factory is imported and run, so `source` must come from the operator.
    """
    if source == "mock":
        return MockModel()
    with needing_extra():
        from .assembly import load

        return load(source, device)


def is_light(source: str, device: DeviceChoice) -> bool:
    """Whether every worker can afford its own copy: a small ONNX model, on the CPU."""
    if source == "mock":
        return True
    if not Path(source).exists():
        return False
    with needing_extra():
        from ..adapters.bundle import Bundle

    bundle = Bundle.open(Path(source))
    if bundle.is_python or device == "cuda" or (device == "auto" and has_nvidia_card()):
        return False
    model = bundle.model_path
    files = model.parent.glob(f"{glob.escape(model.name)}*")  # With policy.onnx.data, if any.
    return sum(file.stat().st_size for file in files) < HEAVY_BYTES


@contextlib.contextmanager
def needing_extra() -> Generator[None]:
    """Turns the failed import of a dependency that the base install lacks into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PolicyError(
            f"this needs {error.name}, which the base install leaves out. "
            "Install motorpool with the `cpu` extra, or with `gpu` for an NVIDIA card"
        ) from error
