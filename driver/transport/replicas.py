"""Several servers of one policy, as one RuntimeModel."""

import itertools
import random
import time
from dataclasses import replace

import numpy as np

from ...core.checks import check_request
from ...core.errors import EpisodeLostError, MotorpoolError, UnreachableError, UnsupportedError
from ...core.host.waiting import Waiter
from ...core.model import RuntimeModel
from ...core.rows import Prediction, PredictRequest, RowFault, marked, stitch
from ...core.specs import Array, Terms
from .endpoint import Endpoint
from .remote import RemoteModel

_FAILOVER_S = 1.0
_SHUN_S = 10.0


async def open_remote(
    endpoint: Endpoint, terms: Terms, waiter: Waiter, *, first: int | None = None
) -> RuntimeModel:
    """A route on each of the endpoint's servers that answers. `first` gets the first episodes."""
    if len(endpoint.addresses) == 1:
        return await RemoteModel.open(endpoint.addresses[0], endpoint, terms, waiter)
    endpoint = replace(endpoint, reconnect_s=min(endpoint.reconnect_s, _FAILOVER_S))
    models: list[RemoteModel] = []
    unreachable: list[str] = []
    try:
        for address in endpoint.addresses:
            try:
                models.append(await RemoteModel.open(address, endpoint, terms, waiter))
            except UnreachableError as error:
                unreachable.append(str(error))
        if not models:
            raise UnreachableError("; ".join(unreachable))
        if len(versions := {str(model.spec.version) for model in models}) > 1:
            raise UnsupportedError(f"the replicas serve different versions: {sorted(versions)}")
    except MotorpoolError:
        for model in models:
            await model.release_adapter(_FAILOVER_S)
        raise
    return Replicas(models, random.randrange(len(models)) if first is None else first)


class Replicas(RuntimeModel):
    """An episode stays where it began, and is lost with that replica.

    New episodes join the others of their request, so that a set of lanes needs one message a step.
    """

    def __init__(self, models: list[RemoteModel], first: int) -> None:
        self.spec, self.wants_history = models[0].spec, models[0].wants_history
        self._models = models
        self._turns = itertools.count(first)
        self._homes: dict[bytes, int] = {}
        self._shunned_until = [0.0] * len(models)

    async def predict(self, request: PredictRequest) -> Prediction:
        request = check_request(request, self.spec)
        keys = request.episodes.tolist()
        homes = np.fromiter(map(self._homes.get, keys, itertools.repeat(-1)), np.int64, len(keys))
        if (new := homes < 0).any():
            homes[new] = home = self._choose(homes[~new])
            self._homes.update(dict.fromkeys(request.episodes[new].tolist(), home))
        if (homes == homes[0]).all():
            return await self._predict_at(int(homes[0]), request)
        shares = [(homes == home, home) for home in np.unique(homes).tolist()]
        return stitch(
            [(rows, await self._predict_at(at, request.take(rows))) for rows, at in shares]
        )

    async def reset_adapter(self, episodes: Array) -> None:
        homes = np.array([self._homes.pop(key, -1) for key in episodes.tolist()], np.int64)
        for home in np.unique(homes[homes >= 0]).tolist():
            await self._models[home].reset_adapter(episodes[homes == home])

    async def release_adapter(self, timeout_s: float) -> None:
        for model in self._models:
            await model.release_adapter(timeout_s / len(self._models))

    def _healthy(self) -> list[int]:
        return [home for home, until in enumerate(self._shunned_until) if until <= time.monotonic()]

    def _choose(self, neighbours: Array) -> int:
        healthy = self._healthy() or list(range(len(self._models)))
        if len(neighbours := neighbours[np.isin(neighbours, healthy)]):
            return int(neighbours[0])
        return healthy[next(self._turns) % len(healthy)]

    async def _predict_at(self, home: int, request: PredictRequest) -> Prediction:
        try:
            prediction = await self._models[home].predict(request)
            if self.spec.awaits_probe:
                self.spec = self._models[home].spec
            return prediction
        except UnreachableError as error:
            self._shunned_until[home] = time.monotonic() + _SHUN_S
            if not self._healthy():
                raise
            lost = EpisodeLostError(f"its replica is gone: {error}")
        faults = [RowFault(row, lost) for row in np.flatnonzero(request.steps).tolist()]
        if not (starting := ~marked(len(request), faults)).any():
            return Prediction({}, faults)
        for key in request.episodes[starting].tolist():
            self._homes.pop(key, None)
        return stitch([(starting, await self.predict(request.take(starting)))], faults)
