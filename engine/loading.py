"""From what an operator names to a policy that is proven, warm and ready to serve."""

import contextlib
import glob
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import PolicyError
from ..core.mock import MockModel
from ..core.model import RuntimeModel
from .options import HEAVY_BYTES, DeviceChoice, parse_device

if TYPE_CHECKING:
    from .text.kv_engine import KvTokenEngine
    from .text.model import LanguageModel


def load_policy(source: str | Path, *, device: DeviceChoice = "auto") -> RuntimeModel:
    """Loads an .onnx file, a bundle's folder, `module:factory` or `mock`. Raises PolicyError.

    A factory is imported and run, so `source` must come from the operator.
    """
    parse_device(device)
    if source == "mock":
        return MockModel()
    with needing_extra():
        from .assembly import load

        return load(source, device)


def load_language_model(folder: str | Path, *, device: DeviceChoice = "auto") -> "LanguageModel":
    """Loads a folder that `motorpool import` wrote. Raises PolicyError."""
    with needing_extra():
        from ..adapters.bundle.folder import MANIFEST, Bundle
        from .assembly import load_language_bundle

        if not Path(folder).exists():
            raise PolicyError(f"there is no folder {folder}. A server is grpc://HOST:PORT")
        bundle = Bundle.open(Path(folder)) if (Path(folder) / MANIFEST).exists() else None
        if bundle is None or bundle.manifest.decoder is None:
            raise PolicyError(
                f"{folder} isn't a language model's bundle: `motorpool import` writes one"
            )
        return load_language_bundle(bundle, device)


def load_token_engine(folder: str | Path, *, device: DeviceChoice = "auto") -> "KvTokenEngine":
    """One conversation's engine. For several on the same weights, see `load_language_model`."""
    return load_language_model(folder, device=device).engine()


def is_light(source: str, device: DeviceChoice) -> bool:
    """Whether every worker can afford its own copy: a small ONNX model, on the CPU."""
    if source == "mock":
        return True
    if not Path(source).exists():
        return False
    with needing_extra():
        from ..adapters.bundle.folder import Bundle

    bundle = Bundle.open(Path(source))
    if bundle.is_python or bundle.manifest.given("decoder", "denoiser"):
        return False
    with needing_extra():
        from .onnx.choosing import is_gpu

    if is_gpu(device):
        return False
    files = {  # With policy.onnx.data, if any.
        file
        for model in bundle.model_paths
        for file in model.parent.glob(f"{glob.escape(model.name)}*")
    }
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
