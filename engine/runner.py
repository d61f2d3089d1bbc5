"""Runs a policy's passes one at a time, on the event loop or beside it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

from ..core.model import Result
from ..core.rows import Prediction

Pass: TypeAlias = Callable[[], list[Result]]


class Runner:
    """A hop to a thread costs more than a pass of microseconds, and a long pass would
    stall the loop. So it learns, from the times it measures, how many rows may run inline.
    """

    def __init__(self, *, max_inline_s: float) -> None:
        self._max_inline_s = max_inline_s
        self.inline_rows = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="forward")
        self._last: Future[Any] | None = None

    async def run(self, work: Pass, num_rows: int, *, inline: bool) -> list[Result]:
        """Work runs in the order it came. Once begun it finishes, even if this is cancelled."""
        if inline and self._idle():
            return self.timed(work, num_rows)
        behind_another = not self._idle()
        future = self._thread.submit(self.timed, work, num_rows)
        # A cancelled call counts as done while those before it still run, so a marker follows it.
        self._last = self._thread.submit(int) if behind_another else future
        return await asyncio.wrap_future(future)

    def soon(self, chore: Callable[[], object]) -> None:
        """Does something quick now, or straight after the work that is waiting."""
        if self._idle():
            chore()
        else:
            self._last = self._thread.submit(chore)

    def timed(self, work: Pass, num_rows: int) -> list[Result]:
        """Runs work in this thread, and learns from its time.

        Beside the event loop that is the thread's CPU time, since its waits for the GIL would make
        a busy server take every pass for a long one.
        """
        clock = time.perf_counter if num_rows <= self.inline_rows else time.thread_time
        start = clock()
        results = work()
        elapsed_s = clock() - start
        if elapsed_s > self._max_inline_s:
            self.inline_rows = min(self.inline_rows, num_rows - 1)
        elif num_rows > self.inline_rows and all(map(_ran_whole, results)):
            self.inline_rows = num_rows
        return results

    def _idle(self) -> bool:
        if self._last is not None and self._last.done():
            self._last = None
        return self._last is None


def _ran_whole(result: Result) -> bool:
    """A refused row is quick, and says nothing of how long the model takes."""
    return isinstance(result, Prediction) and not result.faults
