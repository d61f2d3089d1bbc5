"""A model, matched to one env's spaces."""

import asyncio
import copy
import logging
from collections.abc import Sequence

from ...core.checks import check_request
from ...core.errors import MotorpoolError, RouteLostError
from ...core.ids import format_episode_id
from ...core.model import Result, RuntimeModel, as_error
from ...core.rows import Prediction, PredictRequest, RowFault
from ...core.specs import Array, Playback, Spaces
from .bounds import ActionFinisher
from .matching import match
from .pixels import as_models_pixels

log = logging.getLogger(__name__)


class MatchedModel(RuntimeModel):
    """Checks what goes in and what comes out. A server calls `check` and `finish` itself, once for
    all the clients that have such spaces.
    """

    def __init__(self, model: RuntimeModel, spaces: Spaces, playback: Playback) -> None:
        """Raises InvalidInputError or UnsupportedError if the model can't serve this client."""
        self.model = model = model.for_spaces(spaces)
        self.spec, fits = match(model.spec, spaces, playback)
        self.fuses_predicts = model.fuses_predicts
        self.wants_history = model.wants_history and self.spec.horizon > 1
        frames = self.spec.horizon + playback.prefetch
        self._finisher = ActionFinisher(model.spec, fits, frames=frames, finite=model.checks_values)
        self._converts_pixels = self.spec.observations is not model.spec.observations
        self._released = False

    def check(self, request: PredictRequest) -> PredictRequest:
        """The request as the model takes it. Raises InvalidInputError."""
        if self._released:
            raise RouteLostError("the model has been released")
        request = check_request(request, self.spec)
        return as_models_pixels(request, self.model.spec) if self._converts_pixels else request

    def finish(self, prediction: Prediction, episodes: Array) -> Prediction:
        """The model's prediction as the env takes it. Raises BrokenReplyError."""
        prediction = self._finisher(prediction, len(episodes))
        if not prediction.faults:
            return prediction
        return prediction._replace(faults=[named(f, episodes) for f in prediction.faults])

    async def predict(self, request: PredictRequest) -> Prediction:
        checked = self.check(request)
        try:
            prediction = await self.model.predict(checked)
        except Exception as error:
            raise as_error(error) from None
        return self.finish(prediction, request.episodes)

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        results: dict[int, Result] = {}
        checked: dict[int, PredictRequest] = {}
        for index, request in enumerate(requests):
            try:
                checked[index] = self.check(request)
            except MotorpoolError as error:
                results[index] = error
        given = await self.model.predict_group([*checked.values()])
        for (index, request), result in zip(checked.items(), given, strict=True):
            try:
                ok = isinstance(result, Prediction)
                results[index] = self.finish(result, request.episodes) if ok else result
            except MotorpoolError as error:
                results[index] = error
        return [results[index] for index in range(len(requests))]

    async def reset_adapter(self, episodes: Array) -> None:
        await self.model.reset_adapter(episodes)

    async def release_adapter(self, timeout_s: float) -> None:
        self._released = True
        try:
            # The state is still dropped if that takes longer, as it does behind a slow pass.
            await asyncio.wait_for(asyncio.shield(self.model.release_adapter(timeout_s)), timeout_s)
        except Exception:
            log.warning("a released model's episodes haven't been dropped", exc_info=True)


def named(fault: RowFault, episodes: Array) -> RowFault:
    """The fault, with its episode's id before its message."""
    error = copy.copy(fault.error)
    error.args = (f"episode {format_episode_id(episodes[fault.row])}: {error}",)
    return RowFault(fault.row, error)
