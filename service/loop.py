"""The loop of one version: take what is waiting, merge it, run the model, and answer.

There is no timer. A lone request runs at once, and whatever arrives meanwhile is the next batch.
"""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from typing import Any

from ..core.errors import DeadlineExceededError, MotorpoolError
from ..core.host.machine import usable_cpus
from ..core.model import Result, as_error
from ..core.rows import Prediction
from .batch import Batch, Group, alike
from .intake import Intake
from .ledger import Ledger, keys_of
from .limits import Limits
from .metrics import CANCELLED, OK, outcome_of
from .models import Version
from .requests import Answers, Request

_AMPLE_ROWS = 64
"""With so many rows, a pass's fixed cost is too small a share to wait for more."""
_PROMPT_S = 0.0006
"""A lone request is prompt if it comes this soon after the last answer."""


class Loop:
    def __init__(self, version: Version, ledger: Ledger, limits: Limits) -> None:
        self._model, self._metrics, self._ledger = version.model, version.metrics, ledger
        self.intake = Intake(limits, self._expire)
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._num_running = 0
        self._prompt_s = _PROMPT_S if usable_cpus() > 1 else 0.0
        self._prompt_until, self._num_prompt = 0.0, 0
        self._alone: dict[Request, asyncio.Task[None]] = {}
        """A model that doesn't fuse gets each request as it comes, in a task of its own."""

    def submit(self, request: Request) -> None:
        """For a request that the ledger has admitted. Raises OverloadedError."""
        self.intake.put(request)
        request.route.pending.add(request)
        request.withdraw = self._withdraw
        if not self._model.fuses_predicts:
            del self.intake.waiting[request]
            self._alone[request] = self._start(self._pass([request]))
        elif self._num_running < self._model.max_in_flight:
            self._num_running += 1
            self._start(self._run())

    async def _run(self) -> None:
        try:
            while requests := await self._take():
                prompt = len(requests) == 1 and requests[0].arrived < self._prompt_until
                self._num_prompt = self._num_prompt + 1 if prompt else 0
                await self._pass(requests)
                del requests
                self._prompt_until = time.monotonic() + self._prompt_s
                if self.intake.waiting:
                    await asyncio.sleep(0)  # A short pass doesn't yield, and sockets need reading.
                while self._expects_another():  # noqa: ASYNC110
                    await asyncio.sleep(0)
        finally:
            self._num_running -= 1

    async def _take(self) -> list[Request]:
        """Under load more requests are already being read, so it waits while their count grows.

        A lone one waits for none.
        """
        intake, seen = self.intake, 1
        while seen < len(intake.waiting) and intake.num_rows < _AMPLE_ROWS:
            seen = len(intake.waiting)
            await asyncio.sleep(0)  # One turn of the event loop reads a message,
            await asyncio.sleep(0)  # and a front with tasks submits it in the next.
        return intake.take()

    def _expects_another(self) -> bool:
        """After a few prompt requests, the loop polls for the next. A core that has slept is slow
        to wake and has cold caches, which adds a third to a small request.
        """
        waits = self._num_prompt > 2 and not self.intake.waiting
        return waits and time.monotonic() < self._prompt_until

    async def _pass(self, requests: list[Request]) -> None:
        try:
            batches = self._merge(alike(requests))
            while batches:
                start = time.monotonic()
                results = await self._predict(batches)
                pass_s = time.monotonic() - start
                self._measure(batches, results[0], pass_s)
                apart: list[Request] = []
                for batch, result in zip(batches, results, strict=True):
                    if isinstance(result, Prediction):
                        self._answer(batch, result, pass_s)
                    elif len(batch.requests) == 1:
                        self._refuse(batch.requests[0], result)
                    else:  # The error may be one client's alone.
                        apart += [request for request in batch.requests if request.withdraw]
                batches = self._merge(Group([request]) for request in apart) if apart else []
        except Exception as error:
            for request in requests:
                self._refuse(request, as_error(error), took_state=True)

    def _merge(self, groups: Iterable[Group]) -> list[Batch]:
        """A group that fails its checks is halved, until the requests at fault are alone."""
        batches: list[Batch] = []
        for group in groups:
            try:
                batches.append(Batch(group))
            except MotorpoolError as error:
                if (half := len(group.requests) // 2) > 0:
                    batches += self._merge(map(group.part, (slice(half), slice(half, None))))
                else:
                    self._refuse(group.requests[0], error)
        return batches

    async def _predict(self, batches: list[Batch]) -> list[Result]:
        models = [batch.binding.matched.model for batch in batches]
        if self._model.fuses_predicts and all([model is self._model for model in models]):  # noqa: C419
            return await self._model.predict_group([batch.rows for batch in batches])
        results: list[Result] = []
        for model, batch in zip(models, batches, strict=True):
            try:
                results.append(await model.predict(batch.rows))
            except Exception as error:
                results.append(as_error(error))
        return results

    def _answer(self, batch: Batch, prediction: Prediction, pass_s: float) -> None:
        now = time.monotonic()
        try:
            answers = batch.answers(prediction, pass_s, now)
        except MotorpoolError as error:
            for request in batch.requests:
                self._refuse(request, error, took_state=True)
            return
        waiting = [(index, r) for index, r in enumerate(batch.requests) if r.withdraw]
        for _, request in waiting:
            self._settle(request, OK, now)
        self._metrics.rows[OK] += len(waiting) * answers.usage.rows
        if answers.prediction.faults:
            self._count_faults(batch, prediction, answers)
        if answers.usage.input_tokens:
            self._metrics.count_tokens(answers.usage)
        batch.requests[0].answer_all(waiting, answers)

    def _count_faults(self, batch: Batch, given: Prediction, answers: Answers) -> None:
        """Only a fault that the model itself has `given` means that it took no state."""
        rows_each, failed = answers.usage.rows, dict[Request, list[bytes]]()
        for fault in answers.prediction.faults:
            self._metrics.rows[OK] -= 1
            self._metrics.rows[outcome_of(fault.error)] += 1
        for fault in given.faults:
            index, row = divmod(fault.row, rows_each)
            request = batch.requests[index]
            failed.setdefault(request, []).append(request.episodes[16 * row : 16 * (row + 1)])
        for request, keys in failed.items():
            self._ledger.give_back(request, keys)

    def _refuse(self, request: Request, error: MotorpoolError, *, took_state: bool = False) -> None:
        if request.withdraw is not None:
            self._settle(request, outcome_of(error), time.monotonic())
            if not took_state:
                self._ledger.give_back(request, keys_of(request.episodes))
            # Its traceback would keep the batch alive until the collector next runs.
            request.answer(error.with_traceback(None))

    def _expire(self, request: Request) -> None:
        error = late(request.deadline - request.arrived)
        self._withdraw(request, outcome_of(error))
        request.answer(error)

    def _withdraw(self, request: Request, outcome: str = CANCELLED) -> None:
        if (task := self._alone.get(request)) is not None:
            task.cancel()
        self._settle(request, outcome, time.monotonic())

    def _settle(self, request: Request, outcome: str, now: float) -> None:
        request.withdraw = None
        self.intake.remove(request)
        request.route.pending.remove(request)
        if self._alone:
            self._alone.pop(request, None)
        self._metrics.count_response(outcome, now - request.arrived)
        for future in request.on_done:
            future.set_result(None)

    def _measure(self, batches: list[Batch], first: Result, pass_s: float) -> None:
        num_rows = sum([batch.rows.steps.size for batch in batches])
        self.intake.row_s = pass_s / num_rows
        self._metrics.batch_rows.observe(num_rows)
        if isinstance(first, Prediction):
            self._metrics.adapt_seconds.observe(first.timing.adapt_s)
            self._metrics.forward_seconds.observe(first.timing.forward_s)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks[task := asyncio.create_task(work)] = None
        task.add_done_callback(self._tasks.pop)
        return task


def late(timeout_s: float) -> DeadlineExceededError:
    return DeadlineExceededError(f"no answer within {max(timeout_s, 0):.3g} s, queue time included")


async def answered(requests: Iterable[Request]) -> None:
    """Waits for those that are pending."""
    futures: list[asyncio.Future[None]] = []
    for request in requests:
        if request.withdraw is not None:
            futures.append(asyncio.get_running_loop().create_future())
            request.on_done = [*request.on_done, futures[-1]]
    if futures:
        await asyncio.wait(futures)
