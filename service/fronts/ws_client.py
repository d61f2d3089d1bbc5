"""A WebSocket client's requests and episodes. Those wires have no ids, so the server keeps them."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...adapters.playback.stepper import Stepper
from ...core.errors import (
    InvalidInputError,
    MotorpoolError,
    TooLargeError,
)
from ...core.host.waiting import OnLoop
from ...core.ids import new_episode_ids
from ...core.model import RuntimeModel
from ...core.nesting import flatten, leaves_to_tensors, nest, renamed
from ...core.packing import ImageFile, unpack
from ...core.rows import Prediction, PredictRequest, RowFault
from ...core.specs import UNNAMED, Array, ModelSpec, Playback, Tensors, Terms
from ..dispatch import Dispatch
from ..routes import Route

_ONE = np.ones(1, bool)


class Client:
    """It has one route. The server makes its requests, so any new version will do for it, unless
    that needs episodes which the client doesn't mark.
    """

    def __init__(
        self, dispatch: Dispatch, alias: str | None, renames: Mapping[str, str], name: str
    ) -> None:
        self.dispatch, self._alias, self._renames, self._name = dispatch, alias, renames, name
        self._route: Route | None = None
        self._unmarked: list[tuple[Array, int]] = []
        self.marks_episodes = True

    @property
    def spec(self) -> ModelSpec:
        """That of the next episode. Raises MotorpoolError if there can be none."""
        return self.route().spec

    def route(self) -> Route:
        """Opened anew if it expired while the client was silent, or its model was unloaded."""
        if (old := self._route) is not None and old.binding is not None:
            return old
        if old is not None and old.id in self.dispatch.ledger.routes:
            self.dispatch.ledger.remove(old)
        try:
            self._route = self.dispatch.resolve(
                self._alias,
                Terms(),
                self._name,
                objection=partial(_objection, self.marks_episodes),
                earlier_versions=old.lost_versions if old else (),
            )
        except MotorpoolError as error:
            raise self.refused(error) from None
        return self._route

    def unpack(self, data: bytes | str) -> dict[Any, Any]:
        try:
            if isinstance(data, str):
                raise InvalidInputError("expected a binary message, not text")
            return unpack(data)
        except MotorpoolError as error:
            raise self.refused(error) from None

    async def read(self, observation: Any, spec: ModelSpec) -> Tensors:
        """One row's tensors, from a message's map."""
        try:
            if not isinstance(observation, dict):
                raise InvalidInputError("expected an observation that is a map")
            leaves = flatten(observation)
            if self._renames:
                leaves = renamed(leaves, self._renames)
            if ImageFile in map(type, leaves.values()):
                leaves |= await _opened(leaves, spec, self.dispatch.limits.max_message_bytes)
            return leaves_to_tensors(leaves, spec, add_row_axis=True)
        except RecursionError:
            raise self.refused(InvalidInputError("the observation is nested too deeply")) from None
        except MotorpoolError as error:
            raise self.refused(error) from None

    async def chunk(self, observation: Any, row: int = 0) -> Tensors:
        """The whole chunk, from a policy that needs no episodes. `row` is for one of a batch."""
        route = self.route()
        observations = await self.read(observation, route.spec)
        while len(self._unmarked) <= row:
            self._unmarked.append((new_episode_ids(1), 0))
        # The step only counts requests, so that a sampling policy's noise differs at each.
        episode, step = self._unmarked[row]
        self._unmarked[row] = episode, step + 1
        request = PredictRequest(episode, np.array([step]), observations)
        actions, faults, *_ = await self.dispatch.predict(route.id, request, None, unmarked=True)
        return _only_row(actions, faults)

    def begin(self, seed: int | None = None) -> "Episode":
        route = self.route()
        binding = self.dispatch.binding(route)
        episode = Episode(self, binding.spec, seed, wants_history=binding.matched.wants_history)
        try:  # Now, since its chunks will be played as this version's.
            self.dispatch.ledger.begin(route, binding, episode.stepper.episodes.tolist())
        except MotorpoolError as error:
            raise self.refused(error) from None
        return episode

    async def end(self, episodes: Array) -> None:
        if self._route is not None and self._route.binding is not None:
            await self.dispatch.reset(self._route.id, episodes)

    def refused(self, error: MotorpoolError) -> MotorpoolError:
        return self.dispatch.refused(error)

    async def close(self) -> None:
        if self._route is not None:
            await self.dispatch.release(self._route.id)


class _Served(RuntimeModel):
    """A client's route, as the model that a stepper calls."""

    keeps_requests = False

    def __init__(self, client: Client, spec: ModelSpec, *, wants_history: bool) -> None:
        self._client, self.spec, self.wants_history = client, spec, wants_history

    async def predict(self, request: PredictRequest) -> Prediction:
        return await self._client.dispatch.predict(self._client.route().id, request, None)

    async def reset_adapter(self, episodes: Array) -> None:
        await self._client.end(episodes)


class Episode:
    """Its client asks at every step, and chunks are played here as the driver plays them."""

    def __init__(
        self, client: Client, spec: ModelSpec, seed: int | None, *, wants_history: bool
    ) -> None:
        self._client, self._spec = client, spec
        model = _Served(client, spec, wants_history=wants_history)
        self.stepper = Stepper(model, 1, Playback(), OnLoop())
        self.stepper.start(_ONE, None if seed is None else np.array([seed], np.uint64))

    async def act(self, observation: Any) -> Tensors:
        return _only_row(*await self.stepper.step(await self._client.read(observation, self._spec)))

    async def end(self) -> None:
        await self.stepper.close()


def needs_episodes(spec: ModelSpec) -> str | None:
    """Why a policy's actions depend on more than the present observation, if they do."""
    if spec.recurrent:
        return "it is recurrent"
    if spec.stateful:
        return "it keeps state for each episode, such as history or its last action"
    if spec.reads_step:
        return "it reads the step"
    return None if spec.ensemble is None else "its chunks are ensembled"


def _objection(marks_episodes: bool, spec: ModelSpec) -> str | None:
    why = None if marks_episodes else needs_episodes(spec)
    return why and f"it marks no episodes, and the new version needs them: {why}"


def _only_row(actions: Tensors, faults: Sequence[RowFault]) -> Tensors:
    if faults:
        raise faults[0].error
    return {key: values[0] for key, values in actions.items()}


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
