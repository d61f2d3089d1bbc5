"""Merges the concurrent predicts of a worker's groups, for a model in its own process."""

import asyncio

from ...core.errors import MotorpoolError
from ...core.model import RuntimeModel, as_error
from ...core.rows import Prediction, PredictRequest


class GroupQueue:
    """Keeps one grouped predict in flight. Whatever arrives behind it goes as the next."""

    def __init__(self, model: RuntimeModel) -> None:
        self._model = model
        self._waiting: dict[asyncio.Future[Prediction], PredictRequest] = {}
        self._drainer: asyncio.Task[None] | None = None

    def submit(self, request: PredictRequest) -> "asyncio.Future[Prediction]":
        self._waiting[future := asyncio.Future[Prediction]()] = request
        self._drainer = self._drainer or asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        try:
            while group := self._waiting:
                self._waiting = {}
                try:
                    results = await self._model.predict_group([*group.values()])
                    answers = [*zip(group, results, strict=True)]
                except Exception as error:
                    answers = [(future, as_error(error)) for future in group]
                for future, result in answers:
                    if future.cancelled():
                        continue
                    if isinstance(result, MotorpoolError):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
        finally:
            self._drainer = None
