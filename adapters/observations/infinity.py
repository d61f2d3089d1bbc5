"""Refuses the rows in which an infinity would reach a model that isn't seen to bound it.

The outputs wouldn't tell. A layer adds infinities of both signs, which makes NaN, and a ReLU or an
argmax turns that into an ordinary number.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.checks import infinity_error
from ...core.rows import RowFault
from ...core.specs import Array
from .history import Readings
from .inputs import Gathered
from .parts import Feature


@dataclass(frozen=True, eq=False)
class Bounded:
    """Which values of one input a model bounds before it uses them, in row-major order."""

    below: Array
    """A mask of the values that may be -inf."""
    above: Array
    """A mask of the values that may be +inf."""
    dtype: np.dtype[Any]
    """The narrowest type that they are cast to first. What overflows it counts as infinite."""

    @classmethod
    def nowhere(cls, dtype: np.dtype[Any]) -> "Bounded":
        return cls(np.array(False), np.array(False), dtype)


class InfinityCheck:
    """Checks one input. It computes the parts again, so it runs only on a suspect batch."""

    def __init__(self, name: str, pieces: Sequence[tuple[Feature, int]], bounded: Bounded) -> None:
        """`pieces` are the features that fill the input, each with the length of its history."""
        self._name, self._pieces, self._bounded = name, pieces, bounded

    def faults(self, batch: Gathered) -> Iterator[RowFault]:
        """Perhaps several for a row. A history row's fault is that of the row that brought it."""
        yield from self._faults(batch.now, np.arange(len(batch.now.steps)), past=False)
        if batch.past is not None and batch.counts is not None:
            owners = np.repeat(np.arange(len(batch.counts)), batch.counts)
            yield from self._faults(batch.past, owners, past=True)

    def _faults(self, readings: Readings, owners: Array, *, past: bool) -> Iterator[RowFault]:
        dtype, stop = self._bounded.dtype, 0
        for feature, length in self._pieces:
            start, stop = stop, stop + length * feature.size
            if feature.camera is not None or (past and length == 1):
                continue
            values = feature.compute(readings)
            values = values.astype(dtype) if dtype.kind == "f" else values
            if values.dtype.kind != "f":  # Ids, or text.
                continue
            # A value moves through every place of its history, so each of them must bound it.
            below, above = (
                mask[start:stop].reshape(length, -1).all(axis=0) if mask.ndim else mask
                for mask in (self._bounded.below, self._bounded.above)
            )
            sound = np.isfinite(values) | (values < 0) & below | (values > 0) & above
            for row in np.flatnonzero(~sound.all(axis=1)).tolist():
                index = int(sound[row].argmin())
                where = f"value {index} of {feature.text}, for {self._name},"
                step = int(readings.steps[row]) if past else None
                yield RowFault(int(owners[row]), infinity_error(where, dtype, history_step=step))


def infinity_faults(checks: Iterable[InfinityCheck], batch: Gathered) -> list[RowFault]:
    """The first fault of each row, in row order."""
    faults = [fault for check in checks for fault in check.faults(batch)]
    first = {fault.row: fault for fault in reversed(faults)}
    return [first[row] for row in sorted(first)]
