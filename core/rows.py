"""Requests and replies. A row is one episode at one step; rows are stored by column."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .errors import BrokenReplyError, MotorpoolError
from .specs import Array, Tensors


@dataclass(frozen=True, slots=True, eq=False)
class History:
    """The steps that each row's episode played since its last predict.

    The first row's come first, oldest first, then the second row's, and so on.
    """

    counts: Array
    """int64 for each row of the request: how many history rows it has."""
    steps: Array
    observations: Tensors
    played: Array

    def owners(self) -> Array:
        """For each history row, the request's row that it belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def take(self, rows: Array) -> "History":
        kept = rows[self.owners()]
        observations = take(self.observations, kept)
        return History(self.counts[rows], self.steps[kept], observations, self.played[kept])


@dataclass(slots=True, eq=False)  # Not frozen, only because that triples the cost of making one.
class PredictRequest:
    """A batch of rows. An episode appears at most once. Nothing changes a request once made."""

    episodes: Array
    """One EPISODE_ID a row."""
    steps: Array
    """int64: env steps since the episode began. Only step 0 creates state."""
    observations: Tensors
    """[rows, ...] for each key."""
    seeds: Array | None = None
    """uint64: each episode's seed. Without them, each episode gets fresh noise."""
    played: Array | None = None
    """int64: the frame that ran at the step before, from the chunk predicted at
    `step - 1 - played`. None for zeros."""
    history: History | None = None

    def __len__(self) -> int:
        return len(self.steps)

    def owning(self) -> "PredictRequest":
        """The same, with its own copy of any observation that is a view of other memory."""
        history = self.history and replace(
            self.history, observations=_owning(self.history.observations)
        )
        return replace(self, observations=_owning(self.observations), history=history)

    def take(self, rows: Array) -> "PredictRequest":
        """The rows that a boolean mask marks. Without history, indices will do too."""
        return PredictRequest(
            self.episodes[rows],
            self.steps[rows],
            take(self.observations, rows),
            None if self.seeds is None else self.seeds[rows],
            None if self.played is None else self.played[rows],
            None if self.history is None else self.history.take(rows),
        )


@dataclass(frozen=True, slots=True)
class RowFault:
    """A row that failed, and so did not advance."""

    row: int
    error: MotorpoolError


class Usage(NamedTuple):
    rows: int = 0
    """Rows answered without a fault."""
    frames: int = 0
    """Action frames, over all those rows."""
    input_tokens: int = 0
    output_tokens: int = 0
    tokens_estimated: bool = False
    cached_tokens: int = 0
    """Of the input tokens, those that were already in the KV cache."""


class Timing(NamedTuple):
    queue_s: float = 0.0
    """All of the server's time that went to neither of the next two."""
    adapt_s: float = 0.0
    forward_s: float = 0.0
    batch_rows: int = 0
    """Rows in the batch that those two are for, other clients' included."""


class Prediction(NamedTuple):
    """A model need only give actions and faults. A server fills in the rest."""

    actions: Tensors
    """[rows, frames, ...] for each action. Frame 0 is for the row's step, frame 1 for the next.

    The entries of a row with a fault mean nothing. If every row has one, this may be empty.
    """
    faults: Sequence[RowFault] = ()
    """In row order."""
    timing: Timing = Timing()
    usage: Usage = Usage()
    versions: Sequence[str] = ()
    """Which version of the model answered: one for all rows, or one for each."""


def take(tensors: Tensors, rows: Array | slice) -> dict[str, Array]:
    return {key: values[rows] for key, values in tensors.items()}


def _owning(tensors: Tensors) -> Tensors:
    return {key: np.require(values, requirements="O") for key, values in tensors.items()}


def concatenate(parts: Sequence[Tensors]) -> Tensors:
    if len(parts) == 1:
        return parts[0]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def size_in_bytes(request: PredictRequest) -> int:
    past = 0 if request.history is None else tensor_bytes(request.history.observations)
    return tensor_bytes(request.observations) + past


def tensor_bytes(tensors: Tensors) -> int:
    size = 0
    for values in tensors.values():
        if values.dtype.hasobject:
            size += sum(len(item) for item in values.flat if isinstance(item, bytes))
        else:
            size += values.nbytes
    return size


def any_in_row(flags: Array) -> Array:
    """A mask of the rows that have any flag set."""
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))


def marked(num_rows: int, faults: Iterable[RowFault]) -> Array:
    """A boolean mask of the rows that have a fault."""
    mask = np.zeros(num_rows, bool)
    mask[[fault.row for fault in faults]] = True
    return mask


def merge(requests: Sequence[PredictRequest]) -> PredictRequest:
    """One request with the rows of all, in order.

    They must agree in keys, shapes and types, and in whether they have `seeds` and `played`.
    """
    first = requests[0]
    if len(requests) == 1:
        return first
    return PredictRequest(
        # Several times quicker than np.concatenate, which is slow to promote void types.
        np.frombuffer(b"".join([r.episodes.tobytes() for r in requests]), first.episodes.dtype),
        np.concatenate([r.steps for r in requests]),
        concatenate([r.observations for r in requests]),
        _join([r.seeds for r in requests if r.seeds is not None]),
        _join([r.played for r in requests if r.played is not None]),
        _merge_history(requests),
    )


def _join(columns: list[Array]) -> Array | None:
    return np.concatenate(columns) if columns else None


def _merge_history(requests: Sequence[PredictRequest]) -> History | None:
    histories = [r.history for r in requests if r.history is not None]
    if not histories:
        return None
    counts = [np.zeros_like(r.steps) if r.history is None else r.history.counts for r in requests]
    return History(
        np.concatenate(counts),
        np.concatenate([history.steps for history in histories]),
        concatenate([history.observations for history in histories]),
        np.concatenate([history.played for history in histories]),
    )


def share(prediction: Prediction, start: int, stop: int) -> Prediction:
    """Undoes `merge`: the part of a prediction that is for these rows."""
    faults = prediction.faults
    if faults:
        first, last = (bisect_left(faults, row, key=lambda f: f.row) for row in (start, stop))
        faults = [RowFault(fault.row - start, fault.error) for fault in faults[first:last]]
    return Prediction(take(prediction.actions, slice(start, stop)), faults, prediction.timing)


def stitch(
    parts: Sequence[tuple[Array, Prediction]], faults: Iterable[RowFault] = ()
) -> Prediction:
    """Undoes `PredictRequest.take`, from each boolean mask and the prediction for its rows.

    `faults` are for the rows that no mask marks.
    """
    actions: dict[str, Array] = {}
    faults = list(faults)
    for mask, part in parts:
        rows = np.flatnonzero(mask)
        for key, values in part.actions.items():
            if key not in actions:
                actions[key] = np.zeros((len(mask), *values.shape[1:]), values.dtype)
            if actions[key].shape[1:] != values.shape[1:]:
                raise BrokenReplyError("the model's actions changed shape from one row to another")
            actions[key][rows] = values
        faults += [RowFault(int(rows[fault.row]), fault.error) for fault in part.faults]
    timing = max((part.timing for _, part in parts), key=lambda t: t.batch_rows, default=Timing())
    usage = total_tokens(part.usage for _, part in parts)
    return Prediction(actions, sorted(faults, key=lambda fault: fault.row), timing, usage)


def total_tokens(usages: Iterable[Usage]) -> Usage:
    counts = [(u.input_tokens, u.output_tokens, u.cached_tokens) for u in usages]
    taken, given, cached = map(sum, zip((0, 0, 0), *counts, strict=True))
    return Usage(input_tokens=taken, output_tokens=given, cached_tokens=cached)
