"""A policy on the KV core. No batcher stands before it: each request goes straight to the core."""

import asyncio
import functools
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ...adapters.inputs import Batch
from ...adapters.plan import Plan
from ...core.episodes import Cells
from ...core.model import Result
from ...core.rows import PredictRequest
from ...core.specs import Array, ModelSpec, Tensors
from ...core.text import Message, OptionScores, Piece, Sampling, TextModel
from ..forward import Outputs
from ..kv.decoder import MAX_ROWS
from ..policy import Policy
from ..text.model import LanguageModel
from .forward import KvForward

_T = TypeVar("_T")


class KvPolicy(Policy):
    """Each request has a thread. They take turns at the episodes' state and the adapters, and
    overlap in the forward pass.
    """

    fuses_predicts = False

    def __init__(
        self, forward: KvForward, plan: Plan, spec: ModelSpec, model: LanguageModel
    ) -> None:
        super().__init__(forward, plan, spec)
        self.model, self._run_rows, self._preview = model, forward.run, plan.preview
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_ROWS, thread_name_prefix="predict")
        self._running: dict[Future[Any], set[bytes] | None] = {}

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        jobs = [self._after(r.episodes, functools.partial(self.answer, [r])) for r in requests]
        return [result for (result,) in await asyncio.gather(*map(asyncio.wrap_future, jobs))]

    async def reset_adapter(self, episodes: Array) -> None:
        if self._episodes is not None:
            job = self._after(episodes, lambda: self.forget(episodes))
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
        assert batch is not None
        self._lock.release()
        try:
            return self._run_rows(inputs, cells, lambda row, some: self._preview(some, batch, row))
        finally:
            self._lock.acquire()

    def _after(self, episodes: Array | None, work: Callable[[], _T]) -> Future[_T]:
        """Starts work behind what is running on these episodes, or with None on any at all."""
        if self._episodes is None:
            return self._threads.submit(work)
        keys = None if episodes is None else set(episodes.ravel().tolist())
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


class TokenPolicy(KvPolicy, TextModel):
    """Its model has logits, so it answers text requests too, from the same pool."""

    def observe_tokenizer(self, on_hit: Callable[[], None], on_miss: Callable[[], None]) -> None:
        self.model.observe_tokenizer(on_hit, on_miss)

    def generate(self, messages: Sequence[Message], sampling: Sampling) -> AsyncGenerator[Piece]:
        return self.model.generate(messages, sampling)

    async def score(
        self, messages: Sequence[Message], options: Sequence[str], *, conditional: bool
    ) -> OptionScores:
        return await self.model.score(messages, options, conditional=conditional)
