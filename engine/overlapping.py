"""A policy whose calls overlap: one's adapters run while another is in the forward pass."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ..adapters.inputs import Batch
from ..adapters.plan import Plan
from ..core.episodes import Cells
from ..core.model import Result
from ..core.rows import PredictRequest
from ..core.specs import Array, ModelSpec, Tensors
from .forward import Forward, Outputs
from .policy import Policy
from .runner import Pace

_T = TypeVar("_T")


class _Waited(threading.local):
    seconds = 0.0


class OverlappingPolicy(Policy):
    """Each call has a thread. They take turns at the episodes' state and the adapters, and calls
    that share an episode run in the order that they came. Images are prepared out of turn.
    """

    max_in_flight = 2

    def __init__(self, forward: Forward, plan: Plan, spec: ModelSpec) -> None:
        super().__init__(forward, plan, spec)
        self._lock, self._forward_lock = threading.Lock(), threading.Lock()
        self._threads = ThreadPoolExecutor(self.max_in_flight, thread_name_prefix="predict")
        self._running: dict[Future[Any], set[bytes] | None] = {}
        self._waited = _Waited()
        self._pace = Pace(max_inline_s=forward.max_inline_s)
        self._may_run_inline = forward.max_inline_s > 0 and "overlap" not in forward.options
        self._is_small = plan.has_small_images
        # A Python model is promised one thread, as it may keep settings there.
        self._forward_thread = None
        if not forward.max_inline_s:
            self._forward_thread = ThreadPoolExecutor(1, thread_name_prefix="forward")

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        work = functools.partial(self.answer, requests)
        if self._may_run_inline and all(map(self._is_small, requests)):
            # For thumbnails and a light model, the whole pass costs less than a hop to a thread.
            num_rows = sum([request.steps.size for request in requests])
            if num_rows <= self._pace.inline_rows and all(job.done() for job in self._running):
                return self._pace.timed(work, num_rows)
            work = functools.partial(self._pace.timed, work, num_rows)
        episodes = [request.episodes for request in requests]
        return await asyncio.wrap_future(self._after(episodes, work))

    async def reset_adapter(self, episodes: Array) -> None:
        if self._episodes is not None:
            job = self._after([episodes], lambda: self.forget(episodes))
            await asyncio.shield(asyncio.wrap_future(job))

    async def release_adapter(self, timeout_s: float) -> None:
        if self._episodes is not None:
            job = self._after(None, self._forget_all)
            await asyncio.wait([asyncio.wrap_future(job)], timeout=timeout_s)

    def answer(self, requests: Sequence[PredictRequest]) -> list[Result]:
        with self._lock:
            return super().answer(requests)

    def forget(self, episodes: Array) -> None:
        with self._lock:
            super().forget(episodes)

    def _forget_all(self) -> None:
        assert self._episodes is not None
        with self._lock:
            self._episodes.clear()

    def _infer(self, inputs: Tensors, cells: Cells | None, batch: Batch | None) -> Outputs:
        with self._letting_others_adapt():
            self._wait_for(self._forward_lock)
            try:
                if self._forward_thread is None:
                    return self._forward.run(inputs, cells)
                return self._forward_thread.submit(self._forward.run, inputs, cells).result()
            finally:
                self._forward_lock.release()

    @contextlib.contextmanager
    def _letting_others_adapt(self) -> Generator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._wait_for(self._lock)

    def _wait_for(self, lock: threading.Lock) -> None:
        start = time.perf_counter()
        lock.acquire()
        self._waited.seconds += time.perf_counter() - start

    def _clock(self) -> float:
        """It stops while this call waits for its turn, so that the wait counts as queueing."""
        return time.perf_counter() - self._waited.seconds

    def _after(self, episodes: Sequence[Array] | None, work: Callable[[], _T]) -> Future[_T]:
        """Starts work behind what is running on these episodes, or with None on any at all."""
        keys: set[bytes] | None = set()
        if self._episodes is not None:
            keys = None if episodes is None else {k for e in episodes for k in e.ravel().tolist()}
        self._running = {job: held for job, held in self._running.items() if not job.done()}
        earlier = [
            job
            for job, held in self._running.items()
            if keys is None or held is None or not keys.isdisjoint(held)
        ]

        def run() -> _T:
            wait(earlier)  # They were submitted first, so each has a thread or has ended.
            return work()

        self._running[job := self._threads.submit(run)] = keys
        return job
