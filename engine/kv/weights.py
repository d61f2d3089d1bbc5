"""A checkpoint's tensors, read from safetensors files one at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # pyright: ignore[reportUnusedImport]  It gives NumPy bfloat16.
import safetensors

from ...core.errors import PolicyError
from ...core.specs import Array
from .architecture import Architecture

_DERIVED = ("lm_head.weight", ".rotary_emb.inv_freq")
"""Tensors that some checkpoints store although the config determines them."""


class Weights:
    def __init__(self, paths: Sequence[Path], architecture: Architecture) -> None:
        """Raises PolicyError unless the files hold just the architecture's tensors."""
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file: Any = safetensors.safe_open(path, "numpy")
            except Exception as error:
                raise PolicyError(f"{path} can't be read as safetensors: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        expected = architecture.tensor_shapes()
        for name, shape in expected.items():
            if name not in self._files:
                raise PolicyError(f"the checkpoint has no tensor {name}")
            found = self._files[name].get_slice(name)
            if tuple(found.get_shape()) != shape or found.get_dtype() not in ("F32", "F16", "BF16"):
                raise PolicyError(
                    f"{name} should be floats of {list(shape)}, by config.json, "
                    f"but is {found.get_dtype()} of {found.get_shape()}"
                )
        if extra := [
            name for name in self._files.keys() - expected.keys() if not name.endswith(_DERIVED)
        ]:
            raise PolicyError(f"config.json doesn't call for some tensors, such as {min(extra)}")

    def __getitem__(self, name: str) -> Array:
        """In the type that it is stored in."""
        return self._files[name].get_tensor(name)
