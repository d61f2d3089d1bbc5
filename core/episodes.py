"""Which episodes a model holds, where their state is, and which step each may take next."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from .errors import EpisodeLostError
from .rows import PredictRequest, RowFault
from .specs import Array

_LONG_COLUMN = 64
_BEFORE_START = -1
_SPOILT = -(2**62)


class RowsRefusedError(Exception):
    """Some rows can't run. The request may be tried again without them."""

    def __init__(self, faults: Sequence[RowFault]) -> None:
        self.faults = faults


@dataclass(frozen=True, slots=True, eq=False)
class Banks:
    """Where each row of one pass finds its state, and where it leaves the new one."""

    read: Array
    write: Array
    capacity: int
    """How many banks a store must have room for."""


class EpisodeTable:
    """Gives each episode a slot of two banks: its state after its last step, and a spare.

    A pass reads one and writes the other, and `settle` swaps them only for the rows that succeeded.
    Until the next step the spare holds the state from before, so a repeated step is just run again.
    Step 0 reads bank 0, which is never written: stores keep zeros there.

    Slot s has banks 2s and 2s + 1. Slot 0 stands for every episode that isn't held.
    """

    def __init__(
        self,
        *,
        max_advance: int = 1,
        history_rows: int | None = 0,
        on_free: Callable[[Sequence[int]], None] = lambda slots: None,
    ) -> None:
        """`max_advance` is how far one predict may be from the last. Unless it brings
        `history_rows` of the steps between, it must bring them all.
        """
        self._max_advance, self._on_free = max_advance, on_free
        self._history_rows = np.inf if history_rows is None else history_rows
        self._slots: dict[bytes, int] = {}
        self._free: list[int] = []
        self._recent: deque[tuple[bytes, Array]] = deque(maxlen=4)
        self._current = np.zeros(1, np.int64)  # For each slot, the bank with its state.
        self._steps = np.full(2, _BEFORE_START)  # For each bank, the step that wrote it.

    def __len__(self) -> int:
        return len(self._slots)

    def admit(self, request: PredictRequest) -> Banks:
        """Finds each row's banks, making room for new episodes. `settle` must follow.

        Raises RowsRefusedError, with nothing changed, if any row is out of step.
        """
        slots = self._find(request.episodes)
        read = self._current[slots]
        # XOR with 1 gives a slot's other bank. A repeated step reads the state from before it.
        read ^= self._steps[read] == request.steps
        if faults := self._faults(request, slots, self._steps[read]):
            raise RowsRefusedError(faults)

        if np.count_nonzero(request.steps) == len(slots):
            return Banks(read, read ^ 1, len(self._steps))
        new = slots == 0
        read[new] = 2 * self._allocate(request.episodes[new].tolist())
        return Banks(np.where(request.steps == 0, 0, read), read ^ 1, len(self._steps))

    def settle(self, request: PredictRequest, banks: Banks, failed: Array | None = None) -> None:
        """Advances the rows, but leaves those that `failed` marks just before their step."""
        self._current[banks.write >> 1] = banks.write
        self._steps[banks.write] = request.steps
        if failed is not None:
            spoilt = banks.write[failed]
            self._current[spoilt >> 1] = spoilt ^ 1
            self._steps[spoilt] = _SPOILT
            self.drop(request.episodes[failed & (request.steps == 0)])

    def drop(self, episodes: Array) -> None:
        self._release(filter(None, map(self._slots.pop, episodes.tolist(), repeat(0))))

    def clear(self) -> None:
        self._release(self._slots.values())
        self._slots.clear()

    def _find(self, episodes: Array) -> Array:
        """Each episode's slot. Lanes send the same ids at every step, so long columns are kept."""
        column = episodes.tobytes()
        for known, slots in self._recent:
            if known == column:
                return slots
        keys = episodes.tolist()
        slots = np.fromiter(map(self._slots.get, keys, repeat(0)), np.int64, len(keys))
        if len(keys) >= _LONG_COLUMN:
            self._recent.appendleft((column, slots))
        return slots

    def _release(self, slots: Iterable[int]) -> None:
        self._recent.clear()
        self._free += (freed := list(slots))
        self._on_free(freed)

    def _allocate(self, keys: list[bytes]) -> Array:
        self._recent.clear()
        if (lacking := len(keys) - len(self._free)) > 0:
            size = len(self._current)
            added = max(size, lacking)
            self._current = np.pad(self._current, (0, added))
            self._steps = np.pad(self._steps, (0, 2 * added))
            self._free += range(size + added - 1, size - 1, -1)
        kept = len(self._free) - len(keys)
        taken, self._free[kept:] = self._free[kept:], []
        self._slots.update(zip(keys, taken, strict=True))
        slots = np.array(taken, np.int64)
        self._steps[2 * slots] = _BEFORE_START
        return slots

    def _faults(self, request: PredictRequest, slots: Array, last: Array) -> list[RowFault]:
        first, gaps = _first_steps(request)
        advance = first - last
        wrong = advance != 1
        if not gaps and not np.count_nonzero(wrong):
            return []
        brought = request.steps - first
        may_skip = (brought >= self._history_rows) & (advance + brought <= self._max_advance)
        wrong &= (advance < 1) | ~may_skip | (slots == 0)
        for row in np.flatnonzero(wrong).tolist():
            gaps[row] = (int(self._steps[self._current[slots[row]]]) + 1, int(first[row]))
        for row in np.flatnonzero((slots == 0) & (request.steps != 0)).tolist():
            gaps[row] = (0, int(request.steps[row]))
        return [_gap_fault(row, *gaps[row], held=bool(slots[row])) for row in sorted(gaps)]


def _first_steps(request: PredictRequest) -> tuple[Array, dict[int, tuple[int, int]]]:
    """Each row's earliest step, and the expected and received step at each gap in its history."""
    history = request.history
    if history is None:
        return request.steps, {}
    owners, ends = history.owners(), history.counts.cumsum()
    first = request.steps.copy()
    some = history.counts > 0
    first[some] = history.steps[(ends - history.counts)[some]]
    following = np.roll(history.steps, -1)
    following[ends[some] - 1] = request.steps[some]
    broken = np.flatnonzero(following != history.steps + 1)[::-1]
    return first, {int(owners[i]): (int(history.steps[i]) + 1, int(following[i])) for i in broken}


def _gap_fault(row: int, expected: int, received: int, *, held: bool) -> RowFault:
    message = f"expected step {expected}, got step {received}"
    if not held:
        message += ". Its state isn't held: it ended or expired, or the server restarted"
    return RowFault(row, EpisodeLostError(message))


class StateStore:
    """One value of a fixed shape in each bank, in host memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._values = np.zeros((1, *shape), dtype)

    @property
    def episode_bytes(self) -> int:
        return 2 * self._values[0].nbytes

    def read(self, banks: Banks) -> Array:
        """A copy of each row's value: zeros at step 0."""
        return self._values.take(banks.read, 0)

    def write(self, banks: Banks, values: Array) -> None:
        if len(self._values) < banks.capacity:
            self._values = grown(self._values, banks.capacity)
        self._values[banks.write] = values


def grown(store: Array, capacity: int) -> Array:
    """A store's values, followed by zeros up to `capacity` banks."""
    larger = np.zeros((capacity, *store.shape[1:]), store.dtype)
    larger[: len(store)] = store
    return larger
