"""A policy whose calls overlap: one's adapters run while another is in the forward pass."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ..adapters.observations.inputs import Gathered
from ..adapters.pipeline import Pipeline
from ..core.episodes import Banks
from ..core.model import Result
from ..core.rows import PredictRequest
from ..core.specs import Array, ModelSpec, Tensors
from .forward import Forward, Outputs
from .policy import Policy

_T = TypeVar("_T")


class _Waited(threading.local):
    """How long each thread has spent waiting for its turns."""

    seconds = 0.0

    def acquire(self, lock: threading.Lock) -> None:
        if not lock.acquire(False):
            start = time.perf_counter()
            lock.acquire()
            self.seconds += time.perf_counter() - start


class _Released:
    """Releases a held lock for a block. `contextmanager` would cost a tenth of a small pass."""

    def __init__(self, lock: threading.Lock, waited: _Waited) -> None:
        self._lock, self._waited = lock, waited

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *_: object) -> None:
        self._waited.acquire(self._lock)


class OverlappingPolicy(Policy):
    """Runs each call on a thread. Calls take turns, under one lock, at the episodes' state and the
    adapters; images are prepared outside it. Calls that share an episode run in arrival order.
    """

    max_in_flight = 2

    @staticmethod
    def suits(forward: Forward, pipeline: Pipeline) -> bool:
        """Whether to overlap: if +overlap is set, or if preparing images would leave a GPU idle.

        A pass on the CPU takes every core already, and work beside it only slows it. A Python model
        names no device, and is taken to have a GPU.
        """
        on_cpu = forward.findings.get("device") == "cpu"
        return "overlap" in forward.options or (pipeline.has_cameras and not on_cpu)

    def __init__(self, forward: Forward, pipeline: Pipeline, spec: ModelSpec) -> None:
        super().__init__(forward, pipeline, spec)
        self._lock, self._forward_lock = threading.Lock(), threading.Lock()
        self._threads = ThreadPoolExecutor(self.max_in_flight, thread_name_prefix="predict")
        self._running: dict[Future[Any], set[bytes] | None] = {}
        self._waited = _Waited()
        self._released = _Released(self._lock, self._waited)
        self._always_on_threads = not forward.max_inline_s or "overlap" in forward.options
        # A Python model is promised one thread, as it may keep settings there.
        self._forward_thread = None
        if not forward.max_inline_s:
            self._forward_thread = ThreadPoolExecutor(1, thread_name_prefix="forward")

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        work = functools.partial(self.answer, requests)
        if not self._always_on_threads:
            num_rows = sum([request.steps.size for request in requests])
            work = functools.partial(self._runner.timed, work, num_rows)
            # For small images and a light model, the whole pass costs less than a hop to a thread.
            short = num_rows <= self._runner.inline_rows
            if short and not self._unfinished() and self._may_inline(requests):
                return work()
        episodes = [request.episodes for request in requests]
        return await asyncio.wrap_future(self._after(episodes, work))

    async def reset_adapter(self, episodes: Array) -> None:
        if self._episodes is not None:
            future = self._after([episodes], lambda: self.forget(episodes))
            await asyncio.shield(asyncio.wrap_future(future))

    async def release_adapter(self, timeout_s: float) -> None:
        if self._episodes is not None:
            future = self._after(None, self._forget_all)
            await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout_s)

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

    def _infer(self, inputs: Tensors, banks: Banks | None, batch: Gathered | None) -> Outputs:
        with self._letting_others_adapt():
            self._waited.acquire(self._forward_lock)
            try:
                if self._forward_thread is None:
                    return self._forward.run(inputs, banks)
                return self._forward_thread.submit(self._forward.run, inputs, banks).result()
            finally:
                self._forward_lock.release()

    def _letting_others_adapt(self) -> contextlib.AbstractContextManager[None]:
        return self._released

    def _clock(self) -> float:
        """A clock that stops while this call waits for a lock, so the wait counts as queueing."""
        return time.perf_counter() - self._waited.seconds

    def _unfinished(self) -> dict[Future[Any], set[bytes] | None]:
        if self._running:
            self._running = {
                future: held for future, held in self._running.items() if not future.done()
            }
        return self._running

    def _after(self, episodes: Sequence[Array] | None, work: Callable[[], _T]) -> Future[_T]:
        """Starts work once earlier work on these episodes has ended. None means all episodes."""
        keys: set[bytes] | None = set()
        if self._episodes is not None:
            keys = None if episodes is None else {k for e in episodes for k in e.ravel().tolist()}
        earlier = [
            future
            for future, held in self._unfinished().items()
            if keys is None or held is None or not keys.isdisjoint(held)
        ]

        def run() -> _T:
            wait(earlier)  # They were submitted first, so each has a thread or has ended.
            return work()

        self._running[future := self._threads.submit(run)] = keys
        return future
