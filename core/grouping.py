"""Merges concurrent predicts into grouped ones. The server's batcher and the driver both use it."""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

from .errors import MotorpoolError
from .model import Result, as_error, unwrap
from .rows import Prediction, PredictRequest

_Waiting = tuple[PredictRequest, "asyncio.Future[Prediction]"]
_PredictGroup = Callable[[Sequence[PredictRequest]], Awaitable[list[Result]]]


class GroupQueue:
    """Keeps one grouped predict in flight. Whatever arrives behind it goes as the next.

    There is no timer: a lone request goes at once, and groups grow with the load.
    """

    def __init__(self, predict_group: _PredictGroup, *, max_rows: int) -> None:
        """A group has at most `max_rows`, unless it is one request."""
        self._predict_group = predict_group
        self._max_rows = max_rows
        self._waiting: list[_Waiting] = []
        self._smallest_first = False
        self._drainer: asyncio.Task[None] | None = None
        self._in_flight = False
        self.waiting_rows = 0

    def submit(self, request: PredictRequest) -> "asyncio.Future[Prediction]":
        """Queues a request. If its future is cancelled in time, it never reaches the model."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Prediction] = loop.create_future()
        self._waiting.append((request, future))
        self.waiting_rows += request.steps.size
        if self._drainer is None and not self._in_flight:
            self._drainer = loop.create_task(self._drain())
        return future

    async def lead(self, request: PredictRequest) -> Prediction:
        """As `submit`, but an idle queue runs it in this task, before any other can join it."""
        if self._drainer is not None or self._in_flight:
            return await self.submit(request)
        self._in_flight = True
        try:
            return unwrap((await self._run([request]))[0])
        finally:
            self._in_flight = False
            if self._waiting:
                self._drainer = asyncio.create_task(self._drain())

    async def flush(self) -> None:
        """Waits for the requests that are queued now."""
        if self._waiting:
            await asyncio.wait([future for _, future in self._waiting])

    async def _drain(self) -> None:
        try:
            await let_arrivals_join(
                lambda: len(self._waiting) * (self.waiting_rows < self._max_rows)
            )
            while group := self._next_group():
                _hand_out(group, await self._run([request for request, _ in group]))
                if self._waiting:
                    await asyncio.sleep(0)  # A pass may not have yielded, and replies are due.
        finally:
            self._drainer = None

    def _next_group(self) -> list[_Waiting]:
        waiting = [entry for entry in self._waiting if not entry[1].cancelled()]
        if self.waiting_rows > self._max_rows and waiting:
            # The smallest and the oldest take turns, so that neither a lone robot nor a client
            # with thousands of lanes can starve the other.
            self._smallest_first = not self._smallest_first
            order = sorted(waiting, key=_num_rows) if self._smallest_first else waiting
            count = bisect_right(list(accumulate(map(_num_rows, order))), self._max_rows) or 1
            group = order[:count]
            chosen = {future for _, future in group}
            self._waiting = [entry for entry in waiting if entry[1] not in chosen]
        else:
            group, self._waiting = waiting, []
        self.waiting_rows = sum(map(_num_rows, self._waiting))
        return group

    async def _run(self, requests: list[PredictRequest]) -> Sequence[Result]:
        try:
            results = await self._predict_group(requests)
            if len(results) != len(requests):
                raise ValueError(f"{len(results)} results for {len(requests)} requests")
        except Exception as error:
            return [as_error(error)] * len(requests)
        return results


async def let_arrivals_join(count: Callable[[], int]) -> None:
    """Returns when the count of requests stops growing.

    Under load, more are already being read. A lone one doesn't wait for any.
    """
    seen = 1
    while seen < (now := count()):
        seen = now
        await asyncio.sleep(0)  # One turn of the loop reads a message, and one submits it.
        await asyncio.sleep(0)


def _num_rows(entry: _Waiting) -> int:
    return entry[0].steps.size


def _hand_out(group: list[_Waiting], results: Sequence[Result]) -> None:
    for (_, future), result in zip(group, results, strict=True):
        if future.cancelled():
            continue
        if isinstance(result, MotorpoolError):
            future.set_exception(result)
        else:
            future.set_result(result)
