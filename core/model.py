"""The one interface: the client, a policy and the mock are all a RuntimeModel."""

import abc
import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .errors import BackendFailedError, MotorpoolError
from .rows import Prediction, PredictRequest
from .specs import Array, ModelSpec, Spaces

log = logging.getLogger(__name__)

Result: TypeAlias = Prediction | MotorpoolError


class RuntimeModel(abc.ABC):
    """Answers rows with action frames. `motorpool.core.conformance` is this contract as tests.

    A row's answer depends on its own episode alone, never on which rows share its call.
    """

    spec: ModelSpec = ModelSpec()

    fuses_predicts: bool = False
    """True where `predict_group` is one forward pass, so that grouping requests pays."""

    max_in_flight: int = 1
    """How many groups it can work on at once, if it fuses."""

    keeps_requests: bool = True
    """False if it holds none of a request's arrays once it has answered. They may then be memory
    that the client will write its next request to."""

    checks_values: bool = False
    """True if it gives a row with NaN or infinity in its action a fault, so that no route need."""

    tolerance: float = 0.0
    """How far a row's action may be from the one that it would get alone."""

    wants_history: bool = False
    """True where the steps played without a predict must come as history rows on the next."""

    @abc.abstractmethod
    async def predict(self, request: PredictRequest) -> Prediction:
        """The action frames for each row. The request is not changed.

        A malformed request raises InvalidInputError and changes no state. What is wrong with one
        row alone, such as a NaN or a lost episode, is a fault in the prediction: that row stays
        where it was and the others advance. Asking for an episode's last step again gives the same
        answer and doesn't advance it twice.
        """

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        """For each request, in order, its prediction or its own error."""
        return await asyncio.gather(*map(self._predict_or_error, requests))

    async def reset_adapter(self, episodes: Array) -> None:  # noqa: B027
        """Drops the state of ended episodes. Unknown ids are ignored.

        This is only garbage collection: ids never repeat, so a lost call may leak memory but can't
        mix two episodes. Callers log a failure and go on.
        """

    async def release_adapter(self, timeout_s: float) -> None:  # noqa: B027
        """Ends the route and its episodes, within the timeout. It may be called again."""

    def for_spaces(self, spaces: Spaces) -> "RuntimeModel":
        """The model that answers an env with these spaces: itself, unless it adapts to the env."""
        return self

    async def _predict_or_error(self, request: PredictRequest) -> Result:
        try:
            return await self.predict(request)
        except Exception as error:
            return as_error(error)


def unwrap(result: Result) -> Prediction:
    """Raises a result that is an error."""
    if isinstance(result, MotorpoolError):
        raise result
    return result


def as_error(error: Exception) -> MotorpoolError:
    """What to tell the caller of an exception. An unexpected one's traceback goes to the log."""
    if isinstance(error, MotorpoolError):
        return error
    first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
    # TorchScript's errors, for one, end with their cause.
    summary = " ... ".join(line.strip()[:500] for line in (first, *rest[-1:]))
    if next(_occurrences(summary, int(time.monotonic()))) == 0:
        log.error("the model failed", exc_info=error)
    return BackendFailedError(f"the model failed: {summary}")


@functools.lru_cache(maxsize=256)
def _occurrences(summary: str, second: int) -> Iterator[int]:
    """Every row of a large batch can fail alike. One traceback a second is enough."""
    return itertools.count()
