"""A client's route on the server, which can outlive the model that it was resolved to."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import structlog

from ..adapters.budget import EpisodeBudget
from ..adapters.spaces.matched import MatchedModel
from ..core.checks import check_request
from ..core.errors import MotorpoolError, RouteLostError
from ..core.rows import Prediction, PredictRequest, stitch
from ..core.specs import Array, ModelSpec, Playback, Spaces, Specs
from .registry import Entry

log = structlog.get_logger()

RELEASE_TIMEOUT_S = 1.0

Follows: TypeAlias = Callable[[ModelSpec, ModelSpec], bool]
"""From a route's spec and a new version's, whether the route may move on to that."""


@dataclass(frozen=True, eq=False)
class _Leg:
    """The route's episodes on one version of the model."""

    versions: tuple[str]
    route: MatchedModel


class ServedRoute:
    """After a replacement, running episodes finish on their version and new ones use the new one.

    A route stays on its version if `follows` says so, or if the new one isn't what was agreed.
    """

    def __init__(
        self,
        entry: Entry,
        spaces: Spaces,
        playback: Playback,
        budget: EpisodeBudget,
        *,
        follows: Follows,
    ) -> None:
        self._spaces, self._playback, self._budget, self._follows = (
            spaces,
            playback,
            budget,
            follows,
        )
        self._seen: Entry | None = entry
        self._legs = [self._open(entry)]  # New episodes start on the last.
        self.alias = entry.alias
        self.spec: ModelSpec = self._legs[0].route.spec
        self.wants_history = self._legs[0].route.wants_history
        self.used = True
        """Whether a request has come since the last sweep for idle routes."""

    async def predict(
        self, entry: Entry, request: PredictRequest
    ) -> tuple[Prediction, tuple[str, ...]]:
        """The prediction, and the versions that made it. `entry` is what the alias now names."""
        self.used = True
        if entry is not self._seen:
            self.follow(entry)
        if len(self._legs) != 1:
            return await self._predict_on_legs(request)
        leg = self._legs[0]
        return await leg.route.predict(request), leg.versions

    def follow(self, entry: Entry) -> None:
        """Starts new episodes on the alias's new model, if it can."""
        self._seen = entry
        if not self._follows(self.spec, entry.model.spec):
            return
        try:
            leg = self._open(entry)
        except MotorpoolError:
            leg = None
        if leg is None or _interface(leg.route) != _interface(self):
            log.warning(
                "a client must reconnect to get the new version, which needs other requests",
                model=self.alias,
                version=entry.version,
            )
            return
        self._legs = [*self._legs, leg]
        self._drop_empty_legs()

    async def reset(self, episodes: Array) -> None:
        self.used = True
        for leg in self._legs:
            await leg.route.reset_adapter(episodes)
        self._drop_empty_legs()

    async def expire_idle(self) -> None:
        for leg in self._legs:
            await leg.route.expire_idle()
        self._drop_empty_legs()

    async def release(self) -> None:
        """Ends every episode, after the requests already accepted."""
        legs, self._legs, self._seen = self._legs, [], None
        await asyncio.gather(*(leg.route.release_adapter(RELEASE_TIMEOUT_S) for leg in legs))

    def _open(self, entry: Entry) -> _Leg:
        return _Leg(
            (entry.version,),
            MatchedModel(entry.model, self._spaces, self._playback, shared=self._budget),
        )

    def _drop_empty_legs(self) -> None:
        self._legs = [leg for leg in self._legs[:-1] if leg.route.num_episodes] + self._legs[-1:]

    async def _predict_on_legs(self, request: PredictRequest) -> tuple[Prediction, tuple[str, ...]]:
        if not (legs := self._legs):
            raise RouteLostError(f"the model {self.alias!r} was unloaded; resolve again")
        request = check_request(request, self.spec)
        owners = np.full(len(request), len(legs) - 1)
        for index, leg in enumerate(legs[:-1]):
            owners[leg.route.holds(request.episodes)] = index
        used = np.unique(owners).tolist()
        if len(used) == 1:
            return await legs[used[0]].route.predict(request), legs[used[0]].versions

        async def share(index: int) -> tuple[Array, Prediction]:
            rows = owners == index
            return rows, await legs[index].route.predict(request.take(rows))

        # If one share is refused the request is, and sending it again repeats the others safely.
        shares = await asyncio.gather(*map(share, used))
        return stitch(shares), tuple(legs[index].versions[0] for index in owners.tolist())


def _interface(route: MatchedModel | ServedRoute) -> object:
    """What a client relies on once it has resolved."""
    spec = route.spec

    def layout(specs: Specs | None) -> object:
        return specs and {
            key: (s.shape, s.dtype, s.optional, s.history, s.image) for key, s in specs.items()
        }

    history = route.wants_history and (spec.history_rows or -1)
    flags = (spec.seeded, spec.reads_previous_action, spec.ensemble, history)
    return layout(spec.observations), layout(spec.actions), spec.chunk, spec.horizon, flags
