"""A WebSocket client's requests and episodes. Those wires have no ids, so the server keeps them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Mapping
from typing import Any

import numpy as np

from ...adapters.playback.stepper import Stepper
from ...core.checks import check_observations
from ...core.errors import (
    EpisodeLostError,
    InvalidInputError,
    MotorpoolError,
    RouteLostError,
    TooLargeError,
)
from ...core.host.waiting import OnLoop
from ...core.ids import new_episode_ids
from ...core.nesting import flatten, leaves_to_tensors, nest, renamed
from ...core.packing import ImageFile, unpack
from ...core.rows import PredictRequest
from ...core.specs import UNNAMED, Array, ModelSpec, Playback, Tensors
from .ws_pool import only_row
from .ws_routes import ClientRoute, Routes, needs_episodes

_ONE = np.ones(1, bool)


class Session:
    def __init__(self, routes: Routes, alias: str | None, renames: Mapping[str, str]) -> None:
        self._routes, self._dispatch = routes, routes.dispatch
        self._alias, self._renames = alias, renames
        self._route: ClientRoute | None = None
        """Where new episodes begin."""
        self._num_episodes: Counter[ClientRoute] = Counter()
        """An earlier route is kept until its episodes have ended."""
        self._lone_rows: list[tuple[Array, int]] = []

    @property
    def spec(self) -> ModelSpec:
        """Raises MotorpoolError if the route can't be opened."""
        return self._open().spec

    def unpack(self, data: bytes | str) -> dict[Any, Any]:
        try:
            if isinstance(data, str):
                raise InvalidInputError("expected a binary message, not text")
            return unpack(data)
        except MotorpoolError as error:
            raise self.refused(error) from None

    async def read(self, route: ClientRoute, observation: Any) -> Tensors:
        """One row's tensors, from a message's map."""
        spec = route.spec
        try:
            if not isinstance(observation, dict):
                raise InvalidInputError("expected an observation that is a map")
            leaves = flatten(observation)
            if self._renames:
                leaves = renamed(leaves, self._renames)
            if ImageFile in map(type, leaves.values()):
                leaves |= await _opened(leaves, spec, self._dispatch.limits.max_message_bytes)
            tensors = leaves_to_tensors(leaves, spec, add_row_axis=True)
            # Rows that will be pooled must be alike, so that one can't spoil the others.
            return tensors if route.pool is None else check_observations(tensors, spec, 1)
        except RecursionError:
            raise self.refused(InvalidInputError("the observation is nested too deeply")) from None
        except MotorpoolError as error:
            raise self.refused(error) from None

    async def chunk(self, observation: Any, row: int | None = None) -> Tensors:
        """The whole chunk, from a policy that needs no episodes. `row` is for one of a batch."""
        route = self._open()
        try:
            return await self.predict(route, await self.read(route, observation), row)
        except RouteLostError:  # It expired while the client was silent, or was unloaded.
            if why := needs_episodes((route := self._open()).spec):
                raise RouteLostError(f"another policy is now served here, and {why}") from None
            return await self.predict(route, await self.read(route, observation), row)

    def predict(
        self, route: ClientRoute, observations: Tensors, row: int | None = None
    ) -> Awaitable[Tensors]:
        """As `chunk`, for what `read` gave."""
        if route.pool is not None:
            alone = route.num_clients == 1 and row is None
            return route.pool.run_alone(observations) if alone else route.pool.submit(observations)
        row = row or 0
        while len(self._lone_rows) <= row:
            self._lone_rows.append((new_episode_ids(1), 0))
        # The step only counts requests, so that a sampling policy's noise differs at each.
        episode, step = self._lone_rows[row]
        self._lone_rows[row] = episode, step + 1
        return only_row(route, PredictRequest(episode, np.array([step]), observations))

    async def begin(self, seed: int | None = None) -> "Episode":
        if (old := self._route) is not None and self._routes.is_outdated(old):
            self._route = None
            if old not in self._num_episodes:
                await self._routes.leave(old)
        self._num_episodes[route := self._open()] += 1
        if route.pool is not None:
            return Episode(self, route, None)
        stepper = Stepper(route, 1, Playback(), OnLoop())
        stepper.start(_ONE, None if seed is None else np.array([seed], np.uint64))
        return Episode(self, route, stepper)

    async def resume(self, lost: ClientRoute) -> ClientRoute:
        """Moves an episode that has no state to an open route of the same version."""
        if (route := self._open()).version != lost.version:
            raise EpisodeLostError("the version that this episode began on is no longer served")
        self._num_episodes[route] += 1
        await self.ended(lost)
        return route

    async def ended(self, route: ClientRoute) -> None:
        self._num_episodes[route] -= 1
        if not self._num_episodes[route]:
            del self._num_episodes[route]
            if route is not self._route:
                await self._routes.leave(route)

    def refused(self, error: MotorpoolError) -> MotorpoolError:
        return self._dispatch.refused(error)

    async def close(self) -> None:
        for route in filter(None, {self._route, *self._num_episodes}):
            await self._routes.leave(route)

    def _open(self) -> ClientRoute:
        if self._route is None or self._route.lost:
            try:
                self._route = self._routes.join(self._alias)
            except MotorpoolError as error:
                raise self.refused(error) from None
        return self._route


class Episode:
    """Its client asks at every step, and chunks are played here as the driver plays them."""

    def __init__(self, session: Session, route: ClientRoute, stepper: Stepper | None) -> None:
        """A pooled policy has nothing to remember or replay, and so no stepper."""
        self._session, self._route, self._stepper = session, route, stepper

    async def act(self, observation: Any) -> Tensors:
        observations = await self._session.read(self._route, observation)
        if self._stepper is not None:
            actions, faults = await self._stepper.step(observations)
            if faults:
                raise faults[0].error
        else:
            try:
                actions = await self._session.predict(self._route, observations)
            except RouteLostError:
                self._route = await self._session.resume(self._route)
                actions = await self._session.predict(self._route, observations)
        return {key: values[0] for key, values in actions.items()}

    async def end(self) -> None:
        if self._stepper is not None:
            await self._stepper.close()
        await self._session.ended(self._route)


def named(name: str, actions: Tensors) -> dict[str, Any]:
    """A reply's entries. A model's only action takes this name, and several keep their own."""
    return {name: actions[UNNAMED]} if UNNAMED in actions else nest(actions)


async def _opened(leaves: dict[str, Any], spec: ModelSpec, max_bytes: int) -> dict[str, Any]:
    """The files that are read. A camera's adapter opens its own, only if the step needs them."""
    files = {key: value.data for key, value in leaves.items() if type(value) is ImageFile}
    if (read := spec.observations) is not None:
        files = {key: data for key, data in files.items() if key in read}
    arrays = {k: data for k, data in files.items() if read is None or read[k].image != "hwc_rgb"}
    return files | (await asyncio.to_thread(_decoded, arrays, max_bytes) if arrays else {})


def _decoded(files: Mapping[str, bytes], max_bytes: int) -> dict[str, Array]:
    from ...adapters.images.files import open_image

    arrays: dict[str, Array] = {}
    for key, data in files.items():
        with open_image(data, f"image {key!r}") as image:
            if (max_bytes := max_bytes - image.height * image.width * len(image.mode)) < 0:
                raise TooLargeError("once decoded, the images are over max-message-bytes")
            arrays[key] = np.asarray(image)
    return arrays
