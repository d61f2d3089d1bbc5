"""A route: a model, matched to one client's spaces."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.checks import check_request
from ...core.errors import MotorpoolError, RouteLostError
from ...core.ids import EPISODE_ID, format_episode_id
from ...core.model import Result, RuntimeModel, as_error, unwrap
from ...core.rows import Prediction, PredictRequest, RowFault
from ...core.specs import Array, Playback, Spaces
from ..budget import EpisodeBudget
from .bounds import ActionGuard
from .matching import match
from .pixels import as_models_pixels

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Call:
    episodes: Array
    new: set[bytes] | None
    """The episodes that the route didn't hold before."""
    inner: PredictRequest


class MatchedModel(RuntimeModel):
    """Checks what goes in and what comes out, and owns its episodes.

    A shared model sees their ids masked with a secret of the route's, so the same id on another
    route is another episode. Releasing the route drops them, and leaves that model running.
    """

    def __init__(
        self,
        model: RuntimeModel,
        spaces: Spaces,
        playback: Playback,
        *,
        shared: EpisodeBudget | None = None,
    ) -> None:
        """Raises InvalidInputError or UnsupportedError if the model can't serve this client.

        `shared` is the budget of a server on which other routes use the model too.
        """
        self._model = model = model.for_spaces(spaces)
        self.spec, fits = match(model.spec, spaces, playback)
        self.fuses_predicts = model.fuses_predicts
        self.wants_history = model.wants_history and self.spec.horizon > 1
        frames = self.spec.horizon + playback.prefetch
        self._guard = ActionGuard(model.spec, fits, frames=frames, finite=model.checks_values)
        self._converts_pixels = self.spec.observations is not model.spec.observations
        self._mask = np.frombuffer(secrets.token_bytes(16), np.uint64)
        self._shared = shared is not None
        self._budget = shared or EpisodeBudget()
        self._recent: set[bytes] = set()
        self._idle: set[bytes] = set()  # Held, but not seen since the last `expire_idle`.
        # Lanes send the same ids at every step. These columns are known to be distinct and recent.
        self._familiar: deque[bytes] = deque(maxlen=4)
        self._released = False

    @property
    def num_episodes(self) -> int:
        return len(self._recent) + len(self._idle)

    def holds(self, episodes: Array) -> Array:
        """A mask of the episodes that have begun on this route and haven't ended."""
        keys = episodes.tolist()
        recent, idle = (map(held.__contains__, keys) for held in (self._recent, self._idle))
        return np.fromiter(recent, bool, len(keys)) | np.fromiter(idle, bool, len(keys))

    async def expire_idle(self) -> None:
        """Ends the episodes that have taken no step since the last call."""
        expired = _as_episodes(self._idle)
        self._forget(expired.tolist())
        self._idle, self._recent = self._recent, set()
        await self._model.reset_adapter(self._masked(expired))

    async def predict(self, request: PredictRequest) -> Prediction:
        call = self._enter(request)
        try:
            result = await self._model.predict(call.inner)
        except Exception as error:
            result = as_error(error)
        return unwrap(self._leave(call, result))

    async def predict_group(self, requests: Sequence[PredictRequest]) -> list[Result]:
        calls: list[_Call | MotorpoolError] = []
        for request in requests:
            try:
                calls.append(self._enter(request))
            except MotorpoolError as error:
                calls.append(error)
        inner = [call.inner for call in calls if isinstance(call, _Call)]
        results = iter(await self._model.predict_group(inner))
        return [
            self._leave(call, next(results)) if isinstance(call, _Call) else call for call in calls
        ]

    async def reset_adapter(self, episodes: Array) -> None:
        self._forget(episodes.tolist())
        await self._model.reset_adapter(self._masked(episodes))

    async def release_adapter(self, timeout_s: float) -> None:
        self._released = True
        episodes = _as_episodes(self._recent | self._idle)
        # The state is still dropped if that takes longer, as it does behind a slow forward pass.
        dropping = asyncio.ensure_future(
            self.reset_adapter(episodes) if self._shared else self._model.release_adapter(timeout_s)
        )
        try:
            await asyncio.wait_for(asyncio.shield(dropping), timeout_s)
        except Exception:
            log.warning("a released route's episodes haven't been dropped", exc_info=True)

    def _enter(self, request: PredictRequest) -> _Call:
        if self._released:
            raise RouteLostError("the route has been released")
        episodes, new = request.episodes, None
        column = episodes.tobytes()
        familiar = column in self._familiar
        request = check_request(request, self.spec, distinct=familiar)
        if self._converts_pixels:
            request = as_models_pixels(request, self._model.spec)
        if not familiar:
            new = self._track(episodes.tolist())
            self._familiar.append(column)
        if self._shared and self.spec.stateful:
            request = request.with_episodes(self._masked(episodes))
        return _Call(episodes, new, request)

    def _track(self, keys: list[bytes]) -> set[bytes]:
        """Notes that these episodes are in use, and returns those that are new."""
        unseen = set(keys) - self._recent
        new = unseen - self._idle
        self._budget.take(len(new), self.spec.state_bytes)
        self._idle -= unseen
        self._recent |= unseen
        return new

    def _leave(self, call: _Call, result: Result) -> Result:
        if isinstance(result, MotorpoolError):
            self._forget(call.new or ())
            return result
        try:
            prediction = self._guard(result, len(call.episodes))
        except MotorpoolError as error:
            return error
        if not prediction.faults:
            return prediction
        # Only the model's own faults mean that it took no state.
        failed = call.episodes[[fault.row for fault in result.faults]].tolist()
        self._forget((call.new or set()).intersection(failed))
        return prediction._replace(faults=[_named(f, call.episodes) for f in prediction.faults])

    def _forget(self, keys: Collection[bytes]) -> None:
        before = self.num_episodes
        self._familiar.clear()
        self._recent.difference_update(keys)
        self._idle.difference_update(keys)
        self._budget.give_back(before - self.num_episodes, self.spec.state_bytes)

    def _masked(self, episodes: Array) -> Array:
        if not (self._shared and self.spec.stateful):
            return episodes
        words = np.ndarray((len(episodes), 2), np.uint64, episodes.tobytes())
        return np.frombuffer(words ^ self._mask, EPISODE_ID)


def _as_episodes(keys: set[bytes]) -> Array:
    return np.frombuffer(b"".join(keys), EPISODE_ID)


def _named(fault: RowFault, episodes: Array) -> RowFault:
    episode = format_episode_id(episodes[fault.row])
    return RowFault(fault.row, type(fault.error)(f"episode {episode}: {fault.error}"))
