"""A predict, from any front, between its arrival and its answer."""

import abc
import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..core.columns import Packed, pack
from ..core.model import Result
from ..core.rows import Prediction, PredictRequest, Timing, Usage, share, size_in_bytes
from .routes import Binding, Route


class Answers(NamedTuple):
    """For the requests of one batch, which all have `usage.rows` rows."""

    prediction: Prediction
    usage: Usage
    """That of a request with no fault."""
    version: str
    queued_until: float
    """The time now, less that of the adapters and the pass."""

    def of(self, index: int, request: "Request") -> Prediction:
        usage, (_, adapt_s, forward_s, batch_rows) = self.usage, self.prediction.timing
        own = share(self.prediction, index * usage.rows, (index + 1) * usage.rows)
        if own.faults:
            rows = usage.rows - len(own.faults)
            usage = usage._replace(rows=rows, frames=usage.frames // usage.rows * rows)
        timing = Timing(
            max(self.queued_until - request.arrived, 0.0), adapt_s, forward_s, batch_rows
        )
        return Prediction(own.actions, own.faults, timing, usage, (self.version,))


class Request(abc.ABC):
    route: Route
    binding: Binding
    new: Collection[bytes] = ()
    """The episodes that the ledger took in for it. It also sets the two above."""
    withdraw: "Callable[[Request], None] | None" = None
    """Set by whatever has the request, until it is answered."""
    on_done: Sequence[asyncio.Future[None]] = ()

    def __init__(self, episodes: bytes, num_bytes: int, timeout_s: float | None) -> None:
        self.episodes, self.num_rows, self.num_bytes = episodes, len(episodes) >> 4, num_bytes
        self.arrived = now = time.monotonic()
        self.deadline = math.inf if timeout_s is None else now + timeout_s

    @abc.abstractmethod
    def rows(self) -> PredictRequest:
        """As they came, unchecked."""

    @abc.abstractmethod
    def packed(self) -> Packed | None:
        """The same, if they can be merged with others as bytes."""

    @abc.abstractmethod
    def answer(self, result: Result) -> None:
        """Called once, unless it is cancelled. That may be before `Dispatch.submit` returns."""

    @classmethod
    def answer_all(cls, requests: "Sequence[tuple[int, Request]]", answers: Answers) -> None:
        """Each comes with its place in the batch. A front may encode their replies together."""
        for index, request in requests:
            request.answer(answers.of(index, request))

    def cancel(self) -> None:
        """Nobody is waiting any more. If it is still in the intake, it never reaches the model."""
        if self.withdraw is not None:
            self.withdraw(self)


class Decoded(Request):
    """One whose front has made arrays of it."""

    def __init__(
        self, rows: PredictRequest, timeout_s: float | None, on_result: Callable[[Result], None]
    ) -> None:
        super().__init__(rows.episodes.tobytes(), size_in_bytes(rows), timeout_s)
        self._rows, self._on_result = rows, on_result

    def rows(self) -> PredictRequest:
        return self._rows

    def packed(self) -> Packed | None:
        return pack(self._rows)

    def answer(self, result: Result) -> None:
        self._on_result(result)


class Gathering:
    """Waits for the results of several requests."""

    def __init__(self, count: int, on_results: Callable[[list[Result]], None]) -> None:
        self._count, self._on_results = count, on_results
        self._results: dict[int, Result] = {}
        if not count:
            on_results([])

    def put(self, index: int, result: Result) -> None:
        self._results[index] = result
        if len(self._results) == self._count:
            self._on_results([self._results[index] for index in range(self._count)])
