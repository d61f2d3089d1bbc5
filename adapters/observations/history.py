"""What adapters remember of an episode: windows of past readings, and the chunks last predicted."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.episodes import Banks, RowsRefusedError, StateStore
from ...core.errors import InvalidInputError
from ...core.rows import RowFault
from ...core.specs import Array, Tensors

if TYPE_CHECKING:
    from ..images.camera import Camera


@dataclass(slots=True, eq=False)
class Readings:
    """What parts are computed from: a request's own rows, or its history rows."""

    steps: Array
    observations: Tensors
    seeds: Array | None
    previous_action: Array | None
    images: "dict[Camera, Array]" = field(default_factory=dict)
    """What each camera has made of its observation."""


class Window:
    """The last `length` values of a feature, `stride` steps apart."""

    def __init__(
        self,
        size: int,
        dtype: np.dtype[Any],
        *,
        length: int,
        stride: int,
        repeat_first: bool,
        newest_first: bool,
    ) -> None:
        self._repeat_first = repeat_first
        self._shown = slice(None, None, -stride if newest_first else stride)
        self.reach = (length - 1) * stride
        """How many steps back it goes."""
        self._store = StateStore((self.reach + 1, size), dtype)
        self.episode_bytes = self._store.episode_bytes

    def advance(
        self, banks: Banks, steps: Array, now: Array, past: tuple[Array, Array] | None
    ) -> Array:
        """Appends each row's readings, and returns its window as [rows, length * size].

        `now` is [rows, size]. `past` has the history rows' counts and their [n, size] values.
        """
        window = self._store.read(banks)
        if past is None:
            window[:, :-1] = window[:, 1:]
        else:
            window[:, :-1] = self._shifted(window, *past)
        window[:, -1] = now
        if self._repeat_first and np.count_nonzero(steps) < len(steps):
            window[steps == 0] = now[steps == 0, None]
        self._store.write(banks, window)
        return window[:, self._shown].reshape(len(window), -1)

    def _shifted(self, window: Array, counts: Array, past: Array) -> Array:
        """The last span - 1 readings of each row's old window followed by its history rows."""
        rows, span, size = window.shape
        pool = np.concatenate(
            [window.reshape(-1, size), past], dtype=window.dtype, casting="unsafe"
        )
        place = counts[:, None] + np.arange(1, span)
        old = np.arange(rows)[:, None] * span + place
        new = rows * span + (counts.cumsum() - counts)[:, None] + place - span
        return pool[np.where(place < span, old, new)]


class PastChunks:
    """An episode's latest chunks, from which the action that really ran is looked up.

    With prefetch, a client plays from the chunk before the last, so two are kept.
    """

    def __init__(self, *, frames: int, size: int) -> None:
        self._frames = frames
        kept = 1 if frames == 1 else 2
        self._chunks = StateStore((kept, frames, size), np.dtype(np.float32))
        # A mark is the chunk's step plus one, so that zero means there is no chunk.
        self._marks = StateStore((kept,), np.dtype(np.int64))
        self.episode_bytes = self._chunks.episode_bytes + self._marks.episode_bytes

    def previous_actions(self, banks: Banks, rows: Array, steps: Array, played: Array) -> Array:
        """[n, size] for n steps of the request's `rows`: what ran the step before, or zeros."""
        found = self._marks.read(banks).take(rows, 0) == (steps - played)[:, None]
        if self._frames == 1 and not np.count_nonzero(played) and found.all():
            return self._chunks.read(banks).take(rows, 0)[:, 0, 0]  # At step 0, that is zeros.
        started = steps > 0
        known = found.any(axis=1) & (played >= 0) & (played < np.minimum(steps, self._frames))
        if (unknown := started & ~known).any():
            faults = {
                int(rows[i]): InvalidInputError(
                    f"played: step {steps[i]} says that frame {played[i]} of the chunk from step "
                    f"{steps[i] - 1 - played[i]} ran before it, but there is no such frame"
                )
                for i in np.flatnonzero(unknown)[::-1]
            }
            raise RowsRefusedError([RowFault(row, faults[row]) for row in sorted(faults)])
        return self._chunks.read(banks)[rows, found.argmax(axis=1), played * started]

    def remember(self, banks: Banks, steps: Array, chunks: Array) -> None:
        flat = chunks.reshape(len(chunks), self._frames, -1)
        for store, newest in ((self._chunks, flat), (self._marks, steps + 1)):
            if self._frames == 1:
                store.write(banks, newest[:, None])
                continue
            kept = store.read(banks)
            kept[:, 1:] = kept[:, :-1]
            kept[:, 0] = newest
            store.write(banks, kept)
