"""Chunk replay for a set of lanes: when each asks for a chunk, and what it plays meanwhile.

This does no I/O and needs NumPy alone. Lanes are picked by boolean masks.

With horizon H and lead L, the chunk for steps bH to bH + H - 1 is predicted at step
max(0, bH - L). Every frame runs at the step that it was predicted for.
"""

import numpy as np

from ...core.errors import BrokenReplyError, InvalidInputError
from ...core.rows import History
from ...core.specs import Array, Tensors, describe


class Replay:
    def __init__(self, num_lanes: int, *, horizon: int, lead: int, ensemble: float | None) -> None:
        self._horizon, self._lead, self._ensemble = horizon, lead, ensemble
        self._predicted_at = np.zeros(num_lanes, np.int64)
        self._play_until = np.zeros(num_lanes, np.int64)
        self._frames: dict[str, _Newest | _Ensemble] = {}
        self.played = np.zeros(num_lanes, np.int64)
        """For each lane, the frame that it played last."""

    def starved(self, steps: Array) -> Array:
        """The lanes that have no frame for their step."""
        return steps >= self._play_until

    def should_prefetch(self, steps: Array) -> Array:
        return (steps + self._lead == self._play_until) & ~self.starved(steps)

    def quiet_steps(self, lanes: Array, steps: Array) -> int:
        """How many steps pass before any of these lanes asks for a chunk or switches to one."""
        left = (self._play_until - steps)[lanes]
        return max(
            0, int(np.where(left >= self._lead, left - self._lead, left).min(initial=self._horizon))
        )

    def load(self, lanes: Array, steps: Array, chunks: Tensors, *, prefetched: bool) -> None:
        """Switches lanes to new chunks, predicted just now or, if `prefetched`, a lead ago."""
        passed = self._lead if prefetched else 0
        for key, chunk in chunks.items():
            if chunk.shape[1] < self._horizon + self._lead:
                raise BrokenReplyError(
                    f"the horizon and lead need {self._horizon + self._lead} frames, "
                    f"but the chunk has {chunk.shape[1]}"
                )
            if key not in self._frames:
                self._frames[key] = (
                    _Newest(len(lanes), chunk)
                    if self._ensemble is None
                    else _Ensemble(len(lanes), chunk, self._ensemble)
                )
            self._frames[key].load(np.flatnonzero(lanes), steps[lanes], chunk[:, passed:])
        # When the lead equals the horizon, the next chunk would be requested at this same step and
        # be identical. So this chunk plays for two horizons.
        doubled = not prefetched and self._lead == self._horizon
        self._predicted_at[lanes] = steps[lanes] - passed
        self._play_until[lanes] = steps[lanes] + self._horizon * (1 + doubled)

    def play(self, lanes: Array, steps: Array) -> dict[str, Array]:
        """An action for every lane: its frame for its step, or zeros if the mask leaves it out."""
        (indices,) = lanes.nonzero()
        if len(indices) == len(lanes):
            self.played = steps - self._predicted_at
            return {key: frames.play(indices, steps) for key, frames in self._frames.items()}
        self.played[indices] = (steps - self._predicted_at)[indices]
        actions: dict[str, Array] = {}
        for key, frames in self._frames.items():
            values = frames.play(indices, steps[indices])
            actions[key] = np.zeros((len(lanes), *values.shape[1:]), values.dtype)
            actions[key][indices] = values
        return actions

    def restart(self, lanes: Array) -> None:
        """Drops the remaining frames of lanes whose episodes have ended."""
        self._play_until[lanes] = self.played[lanes] = 0
        for frames in self._frames.values():
            frames.clear(lanes)


class _Newest:
    """Each lane's latest chunk."""

    def __init__(self, num_lanes: int, like: Array) -> None:
        self._frames: Array = np.zeros((num_lanes, *like.shape[1:]), like.dtype)
        self._first_step = np.zeros(num_lanes, np.int64)

    def load(self, lanes: Array, steps: Array, frames: Array) -> None:
        frames = frames[:, : self._frames.shape[1]]
        self._frames[lanes, : frames.shape[1]] = frames
        self._first_step[lanes] = steps

    def play(self, lanes: Array, steps: Array) -> Array:
        return self._frames[lanes, steps - self._first_step[lanes]]

    def clear(self, lanes: Array) -> None:
        self._frames[lanes] = 0


class _Ensemble:
    """The weighted mean of every chunk that covers a step, as in ACT, in a ring indexed by step."""

    def __init__(self, num_lanes: int, like: Array, decay: float) -> None:
        self._dtype, self._length = like.dtype, like.shape[1]
        self._sums = np.zeros((num_lanes, *like.shape[1:]))
        self._counts = np.zeros((num_lanes, self._length), np.int64)
        exponents = -decay * np.arange(self._length)
        self._weights = np.exp(exponents).reshape(-1, *[1] * (like.ndim - 2))
        self._totals = self._weights.cumsum(axis=0)

    def load(self, lanes: Array, steps: Array, frames: Array) -> None:
        frames = frames[:, : self._length]
        places = lanes[:, None], (steps[:, None] + np.arange(frames.shape[1])) % self._length
        self._sums[places] += self._weights[self._counts[places]] * frames
        self._counts[places] += 1

    def play(self, lanes: Array, steps: Array) -> Array:
        places = lanes, steps % self._length
        mean = self._sums[places] / self._totals[self._counts[places] - 1]
        self._sums[places] = self._counts[places] = 0
        return mean.astype(self._dtype)

    def clear(self, lanes: Array) -> None:
        self._sums[lanes] = self._counts[lanes] = 0


class HistoryBuffer:
    """The last steps that each lane has played since it asked for a chunk, in a ring of `rows`."""

    def __init__(self, num_lanes: int, *, rows: int) -> None:
        self._rows = rows
        self._counts = np.zeros(num_lanes, np.int64)
        self._played = np.zeros((num_lanes, rows), np.int64)
        self._observations: dict[str, Array] = {}

    def check(self, observations: Tensors) -> None:
        """Makes room for rows like these, or refuses them if those before were different."""
        if self._observations and self._observations.keys() != observations.keys():
            raise InvalidInputError("with history, every step must have the same observation keys")
        for key, values in observations.items():
            shape = (*self._played.shape, *values.shape[1:])
            if key not in self._observations:
                self._observations[key] = np.zeros(shape, values.dtype)
            held = self._observations[key]
            if (held.shape, held.dtype) != (shape, values.dtype):
                raise InvalidInputError(
                    f"observation {key!r} was {describe(held.dtype, held.shape[2:])} "
                    f"and is now {describe(values.dtype, values.shape[1:])}"
                )

    def append(self, lanes: Array, observations: Tensors, played: Array) -> None:
        places = np.flatnonzero(lanes), self._counts[lanes] % self._rows
        for key, values in observations.items():
            self._observations[key][places] = values[lanes]
        self._played[places] = played[lanes]
        self._counts += lanes

    def rows(self, lanes: Array, steps: Array) -> History | None:
        """A copy of what these lanes hold, for a request at their current steps."""
        counts = np.minimum(self._counts, self._rows)
        owners, offsets = np.nonzero(lanes[:, None] & (np.arange(self._rows) < counts[:, None]))
        if not len(owners):
            return None
        ages = counts[owners] - offsets
        held = owners, (self._counts[owners] - ages) % self._rows
        return History(
            counts[lanes],
            steps[owners] - ages,
            {key: values[held] for key, values in self._observations.items()},
            self._played[held],
        )

    def clear(self, lanes: Array) -> None:
        self._counts[lanes] = 0
