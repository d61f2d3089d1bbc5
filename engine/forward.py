"""The part of a policy that runs its model."""

import abc
from collections.abc import Mapping
from typing import Any

from ..core.episodes import Cells
from ..core.specs import Array, Tensors

CHUNK_OUTPUT = "action_chunk"
ACTION_NAMES = (CHUNK_OUTPUT, "actions", "action", "output")
"""An output with one of these names is the action. The first that a model has wins."""


class Forward(abc.ABC):
    batched: bool
    """False if it runs the rows one at a time."""
    max_inline_s: float
    """A pass that is known to be shorter than this may run on the event loop."""
    reproducible: bool
    findings: Mapping[str, Any]

    @abc.abstractmethod
    def run(self, inputs: Tensors, cells: Cells | None) -> tuple[Tensors, Array | None]:
        """From [rows, ...] inputs, [rows, frames, ...] outputs.

        A recurrent model reads and writes its state in `cells`, and also returns a mask of the
        rows whose new state isn't finite, if there are any.
        """
