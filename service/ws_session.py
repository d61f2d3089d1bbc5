"""A WebSocket client's route and episodes. Those wires have neither, so the server keeps them."""

import asyncio
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..adapters.stepper import Stepper
from ..core.errors import InvalidInputError, MotorpoolError, RouteLostError, TooLargeError
from ..core.ids import new_episode_ids
from ..core.model import RuntimeModel
from ..core.nesting import flatten, leaves_to_tensors, nest, renamed
from ..core.packing import ImageFile, unpack
from ..core.rows import Prediction, PredictRequest
from ..core.scheduling import OnLoop
from ..core.specs import UNNAMED, Array, ModelSpec, Playback, Spaces, Tensors
from .dispatch import Dispatch

_ONE = np.ones(1, bool)


class _OnDispatch(RuntimeModel):
    """A route, as a client on the gRPC front would have it."""

    def __init__(self, dispatch: Dispatch, alias: str | None) -> None:
        self._dispatch = dispatch
        self._id, route = dispatch.resolve(alias, Spaces(), Playback(), follows=_needs_no_more)
        self.spec, self.wants_history = route.spec, route.wants_history
        self.lost = False

    async def predict(self, request: PredictRequest) -> Prediction:
        try:
            return await self._dispatch.predict(self._id, request, None)
        except RouteLostError:
            self.lost = True
            raise

    async def reset_adapter(self, episodes: Array) -> None:
        await self._dispatch.reset(self._id, episodes)

    async def release_adapter(self, timeout_s: float) -> None:
        await self._dispatch.release(self._id)


class Session:
    def __init__(self, dispatch: Dispatch, alias: str | None, renames: Mapping[str, str]) -> None:
        self._dispatch, self._alias, self._renames = dispatch, alias, renames
        self._route: _OnDispatch | None = None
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

    async def read(self, observation: Any) -> Tensors:
        """One row's tensors, from a message's map."""
        spec = self._open().spec
        try:
            if not isinstance(observation, dict):
                raise InvalidInputError("expected an observation that is a map")
            leaves = flatten(observation)
            if self._renames:
                leaves = renamed(leaves, self._renames)
            if ImageFile in map(type, leaves.values()):
                leaves |= await _opened(leaves, spec, self._dispatch.limits.max_message_bytes)
            return leaves_to_tensors(leaves, spec, add_row_axis=True)
        except RecursionError:
            raise self.refused(InvalidInputError("the observation is nested too deeply")) from None
        except MotorpoolError as error:
            raise self.refused(error) from None

    async def chunk(self, observations: Tensors, row: int = 0) -> Tensors:
        """The whole chunk for a row, from a policy that needs no episodes."""
        while len(self._lone_rows) <= row:
            self._lone_rows.append((new_episode_ids(1), 0))
        # The step only counts requests, so that a sampling policy's noise differs at each.
        episode, step = self._lone_rows[row]
        self._lone_rows[row] = episode, step + 1
        request = PredictRequest(episode, np.array([step]), observations)
        try:
            prediction = await self._open().predict(request)
        except RouteLostError:  # It expired while the client was silent.
            prediction = await self._open().predict(request)
        if prediction.faults:
            raise prediction.faults[0].error
        return {key: values[0] for key, values in prediction.actions.items()}

    def begin(self, seed: int | None = None) -> "Episode":
        route = self._open()
        stepper = Stepper(route, 1, Playback(), OnLoop())
        stepper.start(_ONE, None if seed is None else np.array([seed], np.uint64))
        return Episode(stepper)

    def refused(self, error: MotorpoolError) -> MotorpoolError:
        return self._dispatch.refused(error)

    async def close(self) -> None:
        if self._route is not None:
            await self._route.release_adapter(0)

    def _open(self) -> _OnDispatch:
        if self._route is None or self._route.lost:
            try:
                self._route = _OnDispatch(self._dispatch, self._alias)
            except MotorpoolError as error:
                raise self.refused(error) from None
        return self._route


class Episode:
    """Its client asks at every step, and chunks are played here as the driver plays them."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    async def act(self, observations: Tensors) -> Tensors:
        actions, faults = await self._stepper.step(observations)
        if faults:
            raise faults[0].error
        return {key: values[0] for key, values in actions.items()}

    async def end(self) -> None:
        await self._stepper.close()


def named(name: str, actions: Tensors) -> dict[str, Any]:
    """A reply's entries. A model's only action takes this name, and several keep their own."""
    return {name: actions[UNNAMED]} if UNNAMED in actions else nest(actions)


def needs_episodes(spec: ModelSpec) -> str | None:
    """Why a policy's actions depend on more than the present observation, if they do."""
    if spec.recurrent:
        return "it is recurrent"
    if spec.stateful:
        return "it keeps state for each episode, such as history"
    if spec.reads_step:
        return "it reads the step"
    return None if spec.ensemble is None else "its chunks are ensembled"


def _needs_no_more(old: ModelSpec, new: ModelSpec) -> bool:
    """A client that was let in without marking its episodes must not be moved to such a policy."""
    return needs_episodes(old) is not None or needs_episodes(new) is None


async def _opened(leaves: dict[str, Any], spec: ModelSpec, max_bytes: int) -> dict[str, Any]:
    """The files that are read. A camera's adapter opens its own, only if the step needs them."""
    files = {key: value.data for key, value in leaves.items() if type(value) is ImageFile}
    if (read := spec.observations) is not None:
        files = {key: data for key, data in files.items() if key in read}
    arrays = {k: data for k, data in files.items() if read is None or read[k].image != "hwc_rgb"}
    return files | (await asyncio.to_thread(_decoded, arrays, max_bytes) if arrays else {})


def _decoded(files: Mapping[str, bytes], max_bytes: int) -> dict[str, Array]:
    from ..adapters.images import open_image

    arrays: dict[str, Array] = {}
    for key, data in files.items():
        with open_image(data, f"image {key!r}") as image:
            if (max_bytes := max_bytes - image.height * image.width * len(image.mode)) < 0:
                raise TooLargeError("once decoded, the images are over max-message-bytes")
            arrays[key] = np.asarray(image)
    return arrays
