"""Notices a caller that has a model to itself, for whom latency is all that matters."""

import asyncio
import time
from contextvars import ContextVar

from ..core.host.machine import usable_cpus

_STREAK = 4
_MAX_POLL_S = 0.001

READ_BY_THE_LOOP = ContextVar("read_by_the_loop", default=False)
"""Set by a task whose socket the event loop reads itself. gRPC's are read by its own threads, which
polling would only take a core from."""


class LoneCaller:
    def __init__(self) -> None:
        self._caller = self._streak = self._arrivals = 0
        self._answered_at = 0.0
        self._brisk = False
        self._has_spare_core = usable_cpus() > 1

    def arrive(self) -> bool:
        """Whether this task also made the last few requests, so that none is likely to join it."""
        caller = id(asyncio.current_task())
        self._arrivals += 1
        if caller != self._caller:
            self._caller, self._streak = caller, 0
            return False
        self._streak += 1
        self._brisk = time.perf_counter() - self._answered_at < _MAX_POLL_S
        return self._streak >= _STREAK

    def answered(self) -> None:
        """If it came straight back last time, the loop polls for it rather than sleep.

        A core that has slept is slow to wake and has cold caches, which doubles a small request.
        """
        self._answered_at = time.perf_counter()
        if self._brisk and self._has_spare_core and READ_BY_THE_LOOP.get():
            self._poll(asyncio.get_running_loop(), self._arrivals)

    def _poll(self, loop: asyncio.AbstractEventLoop, arrivals: int) -> None:
        if arrivals == self._arrivals and time.perf_counter() - self._answered_at < _MAX_POLL_S:
            loop.call_soon(self._poll, loop, arrivals)
