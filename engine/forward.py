"""The part of a policy that runs its model."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..adapters.pipeline import Pipeline, Signature
from ..core.episodes import Banks
from ..core.errors import BrokenReplyError, UnsupportedError
from ..core.rows import RowFault, Usage
from ..core.specs import Array, Tensors

CHUNK_OUTPUT = "action_chunk"
ACTION_NAMES = (CHUNK_OUTPUT, "actions", "action", "output")
"""An output with one of these names is the action. The first that a model has wins."""


class RemembersError(UnsupportedError):
    """The model keeps state of its own, which all episodes would share. No row is to blame."""


class Outputs(NamedTuple):
    chunks: Tensors
    """[rows, frames, ...] for each action."""
    faults: Sequence[RowFault] = ()
    """The rows that failed on their own, in order."""
    usage: Usage = Usage()


class Forward(abc.ABC):
    signature: Signature
    batched: bool
    """False if it runs the rows one at a time."""
    max_inline_s: float
    """A pass that is known to be shorter than this may run on the event loop."""
    reproducible: bool
    findings: Mapping[str, Any]
    """What `inspect` shows. This and `reproducible` are replaced after a late probe."""
    tolerance: float = 0.0
    options: frozenset[str] = frozenset()
    """The device options that are in effect."""

    @abc.abstractmethod
    def run(self, inputs: Tensors, banks: Banks | None) -> Outputs:
        """From [rows, ...] inputs. A recurrent model reads and writes its state in `banks`."""

    def adopt(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Takes over any of the adapters' work that it can do faster, such as on a GPU."""

    def forget(self, slots: Sequence[int]) -> None:  # noqa: B027
        """Called with the slots of ended episodes, to free anything held outside their banks."""


def state_faults(bad_state: Array | None) -> list[RowFault]:
    """For a mask of the rows whose new state isn't finite."""
    if bad_state is None or not np.count_nonzero(bad_state):
        return []
    error = BrokenReplyError("the model's new state holds NaN or infinity")
    return [RowFault(row, error) for row in np.flatnonzero(bad_state).tolist()]
