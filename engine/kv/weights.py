"""A checkpoint's tensors, read from safetensors files one at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  # pyright: ignore[reportUnusedImport]  It gives NumPy bfloat16.
import safetensors

from ...core.errors import PolicyError
from ...core.specs import Array

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

PROJECTIONS = "projections."
"""The name prefix of the linear layers that a policy's prompt may use."""
_DERIVED = ("lm_head.weight", ".rotary_emb.inv_freq")
"""Tensors that some checkpoints store although the config determines them."""


class Weights:
    """Tensors by name. A vision-language model's decoder has the names of a text-only one."""

    def __init__(self, paths: Sequence[Path], expected: Shapes) -> None:
        """Raises PolicyError unless the files hold just these tensors, and any projections."""
        self._places: dict[str, tuple[Any, str]] = {}
        for path in paths:
            try:
                # By default it maps the file, and one that was then cut short would raise SIGBUS.
                file: Any = safetensors.safe_open(path, "numpy", backend="pread")
            except Exception as error:
                raise PolicyError(f"{path} can't be read as safetensors: {error}") from None
            for stored in file.keys():  # noqa: SIM118
                self._places[stored.replace("model.text_model.", "model.")] = file, stored
        self.check(expected)
        unexpected = self._places.keys() - expected.keys()
        if extra := [
            n for n in unexpected if not (n.endswith(_DERIVED) or n.startswith(PROJECTIONS))
        ]:
            raise PolicyError(f"config.json doesn't call for some tensors, such as {min(extra)}")

    def check(self, expected: Shapes) -> None:
        for name, shape in expected.items():
            if name not in self._places:
                raise PolicyError(f"the checkpoint has no tensor {name}")
            file, stored = self._places[name]
            found = file.get_slice(stored)
            if tuple(found.get_shape()) != shape or found.get_dtype() not in ("F32", "F16", "BF16"):
                raise PolicyError(
                    f"{name} should be floats of {list(shape)}, "
                    f"but is {found.get_dtype()} of {found.get_shape()}"
                )

    def __getitem__(self, name: str) -> Array:
        """In the type that it is stored in."""
        file, stored = self._places[name]
        return file.get_tensor(stored)
