"""Merges the requests of all clients into single forward passes, behind a bounded queue."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from ..core.errors import OverloadedError
from ..core.grouping import GroupQueue
from ..core.model import Result, RuntimeModel
from ..core.rows import Prediction, PredictRequest, size_in_bytes
from ..core.specs import Array, Spaces
from .limits import Limits
from .lone import LoneCaller
from .metrics import ModelMetrics

_OWN_BATCH_ROWS = 64
"""A request this large is already an efficient pass, so it doesn't wait to see if others come."""
_SMALL_ROWS = 16
_SMALL_HEADROOM = 1.25
"""Small requests may overfill the queue by this much, so that large ones can't lock them out."""


class Batcher(RuntimeModel):
    """A model that doesn't fuse gets each request as it comes, under the same bound."""

    def __init__(self, model: RuntimeModel, limits: Limits, metrics: ModelMetrics) -> None:
        self.spec = model.spec
        self.wants_history, self.checks_values = model.wants_history, model.checks_values
        self._model, self._limits, self._metrics = model, limits, metrics
        # No method of this object, or the cycle would keep a replaced model's weights in memory.
        self._passes = _Passes(model, metrics)
        self._queues = deque(
            GroupQueue(self._passes.run, max_rows=limits.max_batch_rows)
            for _ in range(model.max_in_flight if model.fuses_predicts else 1)
        )
        self.pending_rows = 0
        """Accepted and not yet answered."""
        self._pending_bytes = 0
        self._lone = LoneCaller()

    def for_spaces(self, spaces: Spaces) -> RuntimeModel:
        model = self._model.for_spaces(spaces)
        return self if model is self._model else Batcher(model, self._limits, self._metrics)

    async def predict(self, request: PredictRequest) -> Prediction:
        num_rows, num_bytes = request.steps.size, size_in_bytes(request)
        if self.pending_rows:
            self._check_room(num_rows, num_bytes)
        self.pending_rows += num_rows
        self._pending_bytes += num_bytes
        lone = self._lone.arrive()
        try:
            if self._model.keeps_requests:
                request = request.owning()
            if not self._model.fuses_predicts:
                return await self._passes.run_alone(request)
            self._queues.rotate()
            if num_rows >= _OWN_BATCH_ROWS or lone:
                return await self._queues[0].lead(request)
            return await self._queues[0].submit(request)
        finally:
            self.pending_rows -= num_rows
            self._pending_bytes -= num_bytes
            self.spec = self._model.spec  # A Python model's is replaced once it has been probed.
            if lone:
                self._lone.answered()

    async def reset_adapter(self, episodes: Array) -> None:
        await self._flush()  # Or a queued step 0 would create state that nobody drops.
        await self._model.reset_adapter(episodes)

    async def release_adapter(self, timeout_s: float) -> None:
        async with asyncio.timeout(timeout_s):
            await self._flush()
            await self._model.release_adapter(timeout_s)

    async def _flush(self) -> None:
        for queue in tuple(self._queues):
            await queue.flush()

    def _check_room(self, num_rows: int, num_bytes: int) -> None:
        headroom = _SMALL_HEADROOM if num_rows <= _SMALL_ROWS else 1
        if self.pending_rows + num_rows > self._limits.max_queue_rows * headroom:
            limit = f"max-queue-rows is {self._limits.max_queue_rows:,}"
        elif self._pending_bytes + num_bytes > self._limits.max_queue_bytes * headroom:
            limit = f"max-queue-bytes is {self._limits.max_queue_bytes:,}"
        else:
            return
        drained_in_ms = round(self.pending_rows * self._passes.row_s * 1000)
        raise OverloadedError(
            f"the model's queue is full: {limit}", min(max(drained_in_ms, 10), 5000)
        )


class _Passes:
    """Runs batches, and measures them."""

    def __init__(self, model: RuntimeModel, metrics: ModelMetrics) -> None:
        self._model, self._metrics = model, metrics
        self.row_s = 0.0

    async def run(self, requests: Sequence[PredictRequest]) -> list[Result]:
        start = time.perf_counter()
        results = await self._model.predict_group(requests)
        num_rows = sum([request.steps.size for request in requests])
        self._observe(start, num_rows, results[0] if results else None)
        return results

    async def run_alone(self, request: PredictRequest) -> Prediction:
        start = time.perf_counter()
        prediction = await self._model.predict(request)
        self._observe(start, len(request), prediction)
        return prediction

    def _observe(self, start: float, num_rows: int, first: Result | None) -> None:
        self.row_s = (time.perf_counter() - start) / (num_rows or 1)
        self._metrics.batch_rows.observe(num_rows)
        if isinstance(first, Prediction):
            self._metrics.adapt_seconds.observe(first.timing.adapt_s)
            self._metrics.forward_seconds.observe(first.timing.forward_s)
