"""A worker's account of what happened, and of where its time went."""

import time
from collections.abc import Callable

from ...core.model import RuntimeModel
from ...core.rows import Prediction, PredictRequest
from ...core.specs import Array
from .grouping import GroupQueue
from .messages import Report

_HEARTBEAT_S = 0.2


class Journal:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send
        self._next_at = 0.0
        self.report = Report()
        self.env_s = 0.0
        """All the time spent in envs so far."""

    def add_env_time(self, seconds: float) -> None:
        self.env_s += seconds
        self.report.effort.env_s += seconds

    def due(self, now: float) -> bool:
        return bool(self.report.results or self.report.setbacks) or now >= self._next_at

    def flush(self) -> None:
        report, self.report = self.report, Report()
        self._next_at = time.perf_counter() + _HEARTBEAT_S
        self._send(report)


class TimedModel(RuntimeModel):
    """The opened model as a worker's groups call it, with each call's time put in the journal.

    A model that fuses has one grouped predict in flight, and the groups that became ready behind it
    go as the next. With any other, each group's predict goes out at once.
    """

    def __init__(self, model: RuntimeModel, journal: Journal, *, num_groups: int) -> None:
        self.spec, self.wants_history = model.spec, model.wants_history
        self._model, self._journal = model, journal
        self._predict = model.predict
        if model.fuses_predicts and num_groups > 1:
            self._predict = GroupQueue(model).submit

    async def predict(self, request: PredictRequest) -> Prediction:
        journal, start = self._journal, time.perf_counter() - self._journal.env_s
        prediction = await self._predict(request)
        # Time spent meanwhile in the other group's envs isn't this request's latency.
        elapsed_s = time.perf_counter() - journal.env_s - start
        effort, timing = journal.report.effort, prediction.timing
        model_s = timing.adapt_s + timing.forward_s if timing.batch_rows else elapsed_s
        rest_s = max(elapsed_s - model_s - timing.queue_s, 0.0)
        effort.requests += 1
        effort.batch_rows += timing.batch_rows or len(request)
        effort.model_s += model_s
        effort.queue_s += timing.queue_s if prediction.versions else rest_s
        effort.wire_s += rest_s if prediction.versions else 0.0
        return prediction

    async def reset_adapter(self, episodes: Array) -> None:
        await self._model.reset_adapter(episodes)
