"""Requests' deadlines: `asyncio.timeout`, with a typed error and without a timer for each."""

import asyncio
import math

from ..core.errors import DeadlineExceededError

_SLOTS_A_TIMEOUT = 64
"""A deadline passes late by at most this fraction of its timeout, so that many share one timer."""


class Deadlines:
    def __init__(self) -> None:
        self._slots: dict[float, set[Deadline]] = {}

    def after(self, timeout_s: float | None) -> "Deadline":
        return Deadline(self, timeout_s)

    def slot(self, loop: asyncio.AbstractEventLoop, timeout_s: float) -> "set[Deadline]":
        """Whatever is in this set when the timeout has passed, expires."""
        width = math.ldexp(0.5 / _SLOTS_A_TIMEOUT, math.frexp(timeout_s)[1])
        when = ((loop.time() + timeout_s) // width + 1) * width
        if (slot := self._slots.get(when)) is None:
            slot = self._slots[when] = set()
            loop.call_at(when, self._expire, when)
        return slot

    def _expire(self, when: float) -> None:
        for deadline in self._slots.pop(when):
            deadline.expire()


class Deadline:
    """Cancels what its block is waiting for, which takes a queued request out of its queue."""

    __slots__ = ("_all", "_expired", "_slot", "_task", "_timeout_s")

    def __init__(self, deadlines: Deadlines, timeout_s: float | None) -> None:
        self._all, self._timeout_s, self._expired = deadlines, timeout_s, False
        self._slot: set[Deadline] | None = None

    def __enter__(self) -> None:
        if self._timeout_s is not None and (task := asyncio.current_task()) is not None:
            if self._timeout_s <= 0:
                raise self._error()
            self._task, self._slot = task, self._all.slot(task.get_loop(), self._timeout_s)
            self._slot.add(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._slot is not None:
            self._slot.remove(self)
        # If the task was cancelled by its client as well, that stands.
        if self._expired and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._error() from None

    def expire(self) -> None:
        self._expired = True
        self._task.cancel()

    def _error(self) -> DeadlineExceededError:
        seconds = max(self._timeout_s or 0, 0)
        return DeadlineExceededError(f"no answer within {seconds:.3g} s, queue time included")
