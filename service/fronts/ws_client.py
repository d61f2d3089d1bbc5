"""A WebSocket client's requests and episodes. Those wires have no ids, so the server keeps them."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...adapters.playback.stepper import Stepper
from ...core.columns import EpisodeRows, Packed
from ...core.errors import (
    InvalidInputError,
    MotorpoolError,
    TooLargeError,
)
from ...core.host.waiting import OnLoop
from ...core.ids import new_episode_ids
from ...core.model import Result, RuntimeModel
from ...core.nesting import flatten, leaves_to_tensors, nest, renamed
from ...core.packing import ImageFile, unpack
from ...core.rows import Prediction, PredictRequest, tensor_bytes
from ...core.specs import UNNAMED, Array, ModelSpec, Playback, Tensors, Terms
from ..dispatch import Dispatch, resolve
from ..requests import Answers, Request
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
        self._unmarked: list[Episode] = []
        self._marks_episodes = False

    @property
    def spec(self) -> ModelSpec:
        """That of the next episode. Raises MotorpoolError if there can be none."""
        return self.route().spec

    def mark_episodes(self) -> None:
        """From now on it does, and so any version will do for it."""
        if not self._marks_episodes and (route := self._route) and route.binding is not None:
            self.dispatch.ledger.remove(route)
        self._marks_episodes = True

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
                objection=partial(_objection, self._marks_episodes),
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

    def chunk(self, observation: Any, row: int = 0) -> Awaitable[Tensors]:
        """The whole chunk, from a policy that needs no episodes. `row` is for one of a batch."""
        while len(self._unmarked) <= row:
            # Their steps only count requests, so that a sampling policy's noise differs at each.
            self._unmarked.append(self.unmarked())
        return self._unmarked[row].chunk(observation, self.spec)

    def unmarked(self) -> "Episode":
        """Steps that are no episode's. Each is answered by the newest version."""
        return Episode(self, self.dispatch.binding(self.route()).matched, None, marked=False)

    def begin(self, seed: int | None = None) -> "Episode":
        route = self.route()
        binding = self.dispatch.binding(route)
        episode = Episode(self, binding.matched, seed, marked=True)
        try:  # Now, since its observations will be read and its chunks played as this version's.
            self.dispatch.ledger.begin(route, binding, episode.id.tolist())
        except MotorpoolError as error:
            raise self.refused(error) from None
        return episode

    async def end(self, episodes: Array) -> None:
        if self._route is not None and self._route.binding is not None:
            await self.dispatch.reset(self._route.id, episodes)

    def refused(self, error: MotorpoolError) -> MotorpoolError:
        return self.dispatch.refused(error)

    async def close(self) -> None:
        self._unmarked.clear()
        if self._route is not None:
            await self.dispatch.release(self._route.id)


class _Served(RuntimeModel):
    """A client's route, as the model that a stepper calls."""

    keeps_requests = False

    def __init__(
        self, client: Client, spec: ModelSpec, *, wants_history: bool, unmarked: bool
    ) -> None:
        self._client, self.spec, self.wants_history = client, spec, wants_history
        self._unmarked = unmarked

    async def predict(self, request: PredictRequest) -> Prediction:
        dispatch, route = self._client.dispatch, self._client.route()
        return await dispatch.predict(route.id, request, None, unmarked=self._unmarked)


class Episode:
    """Its client asks at every step, and chunks are played here as the driver plays them."""

    def __init__(
        self, client: Client, matched: RuntimeModel, seed: int | None, *, marked: bool
    ) -> None:
        self._client, self._unmarked, self._stepper = client, not marked, None
        self.spec = spec = matched.spec
        self.id, self._step = new_episode_ids(1), 0
        seeds = None if seed is None or not spec.seeded else np.array([seed], np.uint64)
        self._rows = EpisodeRows(self.id, seeds)
        if spec.horizon > 1 or spec.ensemble is not None:
            model = _Served(client, spec, wants_history=matched.wants_history, unmarked=not marked)
            self._stepper = Stepper(model, 1, Playback(), OnLoop())
            self._stepper.start(_ONE, seeds)
            self.id = self._stepper.episodes

    async def act(self, observation: Any) -> Tensors:
        if self._stepper is None:
            actions = await self.chunk(observation, self.spec)
        else:
            observations = await self._client.read(observation, self.spec)
            actions, faults = await self._stepper.step(observations)
            if faults:
                raise faults[0].error
        return {key: values[0] for key, values in actions.items()}

    async def chunk(self, observation: Any, spec: ModelSpec) -> Tensors:
        client = self._client
        observations = await client.read(observation, spec)
        row = _Row(self._rows, self._step, observations)
        client.dispatch.submit(client.route().id, row, unmarked=self._unmarked)
        try:
            chunk = await row.chunk
        except BaseException:
            row.cancel()
            del row  # With the error's traceback, it would make a cycle.
            raise
        self._step += 1
        return chunk

    async def end(self) -> None:
        await self._client.end(self.id)


class _Row(Request):
    """These wires have no place for usage or timing, so it is answered with its chunk alone."""

    def __init__(self, episode: EpisodeRows, step: int, observations: Tensors) -> None:
        super().__init__(episode.id, tensor_bytes(observations), None)
        self._episode, self._step, self._observations = episode, step, observations
        self.chunk: asyncio.Future[Tensors] = asyncio.Future()

    def rows(self) -> PredictRequest:
        return self._episode.request(self._step, self._observations)

    def packed(self) -> Packed | None:
        return self._episode.pack(self._step, self._observations)

    def answer(self, result: Result) -> None:
        if self.chunk.done():
            return
        if isinstance(result, MotorpoolError):
            self.chunk.set_exception(result)
        elif result.faults:
            self.chunk.set_exception(result.faults[0].error)
        else:
            self.chunk.set_result({key: values[0] for key, values in result.actions.items()})

    @classmethod
    def answer_all(cls, requests: "Sequence[tuple[int, Any]]", answers: Answers) -> None:
        if answers.prediction.faults:
            super().answer_all(requests, answers)
            return
        actions = answers.prediction.actions.items()
        for index, row in requests:
            resolve(row.chunk, {key: values[index] for key, values in actions})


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
