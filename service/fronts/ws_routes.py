"""The routes of one port's WebSocket clients: one each, or one for all where rows can be pooled."""

from ...core.errors import RouteLostError
from ...core.model import RuntimeModel
from ...core.rows import Prediction, PredictRequest
from ...core.specs import BYTES, Array, ModelSpec, Playback, Spaces
from ..dispatch import Dispatch
from ..registry import Entry
from .ws_pool import RowPool


class ClientRoute(RuntimeModel):
    """A route, as a client on the gRPC front would have it."""

    def __init__(self, dispatch: Dispatch, entry: Entry) -> None:
        pooled = _can_pool(entry.model.spec)

        def follows(old: ModelSpec, new: ModelSpec) -> bool:
            # A client that doesn't mark its episodes must not be moved to a policy that needs that.
            return not pooled and (needs_episodes(old) is not None or needs_episodes(new) is None)

        self._dispatch, self.alias, self.version = dispatch, entry.alias, entry.version
        self._id, route = dispatch.resolve(entry.alias, Spaces(), Playback(), follows=follows)
        self.spec, self.wants_history = route.spec, route.wants_history
        self.pool = RowPool(self, max_rows=dispatch.limits.max_request_rows) if pooled else None
        self.num_clients, self.lost = 0, False

    async def predict(self, request: PredictRequest) -> Prediction:
        try:
            return await self._dispatch.predict(self._id, request, None)
        except RouteLostError:
            self.lost = True
            raise

    async def reset_adapter(self, episodes: Array) -> None:
        await self._dispatch.reset(self._id, episodes)

    async def release_adapter(self, timeout_s: float) -> None:
        self.lost = True
        await self._dispatch.release(self._id)


class Routes:
    def __init__(self, dispatch: Dispatch) -> None:
        self.dispatch = dispatch
        self._pooled: dict[str, ClientRoute] = {}

    def join(self, alias: str | None) -> ClientRoute:
        entry = self.dispatch.registry.find(alias)
        self.dispatch.check_ready()
        route = self._pooled.get(entry.alias)
        if route is None or route.lost or route.version != entry.version:
            route = ClientRoute(self.dispatch, entry)
            if route.pool is not None:
                self._pooled[entry.alias] = route
        route.num_clients += 1
        return route

    async def leave(self, route: ClientRoute) -> None:
        route.num_clients -= 1
        if not route.num_clients:
            await route.release_adapter(0)

    def is_outdated(self, route: ClientRoute) -> bool:
        """A pooled route stays on its version, so its clients move on between their episodes."""
        pooled = route.pool is not None
        return pooled and self.dispatch.registry.get(route.alias).version != route.version


def needs_episodes(spec: ModelSpec) -> str | None:
    """Why a policy's actions depend on more than the present observation, if they do."""
    if spec.recurrent:
        return "it is recurrent"
    if spec.stateful:
        return "it keeps state for each episode, such as history or its last action"
    if spec.reads_step:
        return "it reads the step"
    return None if spec.ensemble is None else "its chunks are ensembled"


def _can_pool(spec: ModelSpec) -> bool:
    """Whether its rows are all alike, and each step's action depends on its observation alone."""
    return (
        spec.observations is not None
        and not (needs_episodes(spec) or spec.seeded or spec.horizon > 1)
        and not any(
            read.optional or read.image or read.dtype == BYTES or None in read.shape
            for read in spec.observations.values()
        )
    )
