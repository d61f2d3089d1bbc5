"""One version's requests, from when they are accepted until they are answered."""

import asyncio
import math
import time
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from ..core.errors import OverloadedError
from .limits import Limits
from .requests import Request

_SMALL_ROWS = 16
_SMALL_HEADROOM = 1.25
"""Small requests may overfill the queue by this much, so that large ones can't lock them out."""
_SCAN_SPACING_S = 2e-6
"""Between two scans for expired requests, for each that is pending. It keeps them a small cost."""


class Intake:
    def __init__(self, limits: Limits, on_expired: Callable[[Request], None]) -> None:
        self._limits, self._on_expired = limits, on_expired
        self.pending: set[Request] = set()
        self.waiting: dict[Request, None] = {}
        """Those of them that no pass has taken, oldest first."""
        self.num_rows = self._num_bytes = 0
        self.row_s = 0.0
        """How long a row took in the last pass."""
        self._smallest_first = False
        # One timer, for the soonest deadline: a timer for each request would cost a third of it.
        self._timer: asyncio.TimerHandle | None = None
        self._soonest = math.inf

    def put(self, request: Request) -> None:
        """Raises OverloadedError. An empty intake takes any request."""
        num_rows, num_bytes = self.num_rows + request.num_rows, self._num_bytes + request.num_bytes
        if num_rows > self._limits.max_queue_rows or num_bytes > self._limits.max_queue_bytes:
            self._check_headroom(request, num_rows, num_bytes)
        self.num_rows, self._num_bytes = num_rows, num_bytes
        self.pending.add(request)
        self.waiting[request] = None
        if request.deadline < self._soonest:
            self._watch(request.deadline)

    def remove(self, request: Request) -> None:
        self.pending.remove(request)
        self.waiting.pop(request, None)
        self.num_rows -= request.num_rows
        self._num_bytes -= request.num_bytes

    def take(self) -> list[Request]:
        """For the next pass: all that are waiting, up to max-batch-rows, or one that is larger."""
        if self._soonest <= time.monotonic():
            self._expire()
        taken, max_rows = [*self.waiting], self._limits.max_batch_rows
        if self.num_rows <= max_rows:
            self.waiting.clear()
            return taken
        # The smallest and the oldest take turns, so that neither a lone robot nor a client with
        # thousands of lanes can starve the other.
        self._smallest_first ^= bool(taken)
        if self._smallest_first:
            taken.sort(key=lambda request: request.num_rows)
        del taken[bisect_right([*accumulate(r.num_rows for r in taken)], max_rows) or 1 :]
        for request in taken:
            del self.waiting[request]
        return taken

    def close(self) -> None:
        self._watch(math.inf)
        self._on_expired = lambda request: None  # Or a cycle would keep the model in memory.

    def _watch(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._soonest, self._timer = deadline, None
        if deadline < math.inf:
            delay_s = max(deadline - time.monotonic(), 0.001)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._expire)

    def _expire(self) -> None:
        now = time.monotonic()
        for request in [request for request in self.pending if request.deadline <= now]:
            if request in self.pending:
                self._on_expired(request)
        soonest = min((request.deadline for request in self.pending), default=math.inf)
        self._watch(max(soonest, now + _SCAN_SPACING_S * len(self.pending)))

    def _check_headroom(self, request: Request, num_rows: int, num_bytes: int) -> None:
        headroom = _SMALL_HEADROOM if request.num_rows <= _SMALL_ROWS else 1
        for name, wanted, limit in (
            ("max-queue-rows", num_rows, self._limits.max_queue_rows),
            ("max-queue-bytes", num_bytes, self._limits.max_queue_bytes),
        ):
            if self.pending and wanted > limit * headroom:
                drained_in_ms = min(max(round(self.num_rows * self.row_s * 1000), 10), 5000)
                raise OverloadedError(
                    f"the model's queue is full: {name} is {limit:,}", drained_in_ms
                )
