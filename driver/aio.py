"""The asyncio client. The blocking one in `client` wraps these classes."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..adapters.playback.stepper import Stepper
from ..core.errors import InvalidInputError, MotorpoolError
from ..core.host import forking
from ..core.host.waiting import OnLoop, Waiter
from ..core.model import RuntimeModel
from ..core.nesting import to_tensors
from ..core.rows import Prediction, RowFault, marked
from ..core.specs import Array, ModelSpec, Playback, Tensors, Terms, describe
from .spaces import assembler, to_spaces
from .transport.endpoint import Endpoint
from .transport.replicas import open_remote

RELEASE_TIMEOUT_S = 2.0
_INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt)


class Options(TypedDict, total=False):
    """The keywords of `connect` and `connect_async`."""

    model: str | None
    """The alias, where several are served."""
    observation_space: Any
    """A Gymnasium space or TensorSpecs. A model that doesn't fit it is refused at once."""
    action_space: Any
    """Likewise. Actions come in its structure, shape and type, clipped to its bounds."""
    horizon: int | None
    prefetch: int
    ensemble: float | None
    pin_version: bool
    """Keep new episodes on this version if the model is replaced."""
    token: str | None
    """By default, the environment's MOTORPOOL_TOKEN."""
    tls_ca: str | Path | None
    timeout_s: float
    reconnect_s: float
    compress: Literal["jpeg", "png"] | None
    transport: Literal["auto", "grpc"]


class LaneError(MotorpoolError):
    """Some lanes got no action and stayed at their step. All the others advanced."""

    def __init__(self, actions: Any, faults: Sequence[RowFault], num_lanes: int) -> None:
        first = faults[0]
        super().__init__(
            f"{len(faults)} of {num_lanes} lanes failed. Lane {first.row}: {first.error}"
        )
        self.actions = actions
        """As `act` would return them, with zeros for the failed lanes. None if all failed."""
        self.failed = marked(num_lanes, faults)
        """A boolean mask, fit for `restart`."""
        self.errors = {fault.row: fault.error for fault in faults}


class _Running:
    """What an episode and a set of lanes share."""

    def __init__(
        self,
        stepper: Stepper,
        spec: ModelSpec,
        seeds: ArrayLike | None,
        assemble: Callable[[Tensors], Any],
    ) -> None:
        self._stepper, self._spec, self._assemble = stepper, spec, assemble
        self._busy = False
        self._closed: str | None = None
        """Why it takes no more steps."""
        forking.watch(self)
        everyone = np.ones(len(stepper.steps), bool)
        stepper.start(everyone, _seeds(seeds, everyone))

    @property
    def last_reply(self) -> Prediction:
        """The server's latest, with its `versions`, `timing` and `usage`."""
        return self._stepper.last

    async def close(self) -> None:
        if not self._closed:
            self._closed = "has ended"
            await self._stepper.close()

    def after_fork(self) -> None:
        self._closed = self._closed or "was begun before a fork, and is the parent's: begin another"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _check_free(self) -> None:
        if self._closed or self._busy:
            state = self._closed or "is still waiting for its last action"
            raise InvalidInputError(f"this episode {state}")


class AsyncEpisode(_Running):
    """One robot."""

    @property
    def id(self) -> uuid.UUID:
        return uuid.UUID(bytes=self._stepper.episodes.tobytes())

    async def act(self, observation: Any) -> Any:
        """The action for this step. If it raises, the episode is still at this step."""
        self._check_free()
        steps = self._stepper.steps
        try:
            self._busy = True
            actions, faults = await self._stepper.step(
                to_tensors(observation, self._spec, add_row_axis=True)
            )
            if faults:
                raise faults[0].error
            return self._assemble({key: values[0] for key, values in actions.items()})
        except _INTERRUPTS:
            self._stepper.interrupted(steps)
            raise
        finally:
            self._busy = False


class AsyncLanes(_Running):
    """A vectorised simulator: one episode in each lane."""

    async def act(self, observations: Any) -> Any:
        """An action for each lane. Raises LaneError if only some failed; on any other error, no
        lane has advanced.
        """
        self._check_free()
        steps = self._stepper.steps
        try:
            self._busy = True
            actions, faults = await self._stepper.step(
                to_tensors(observations, self._spec, add_row_axis=False)
            )
            if faults:
                raise LaneError(self._assemble(actions) if actions else None, faults, len(steps))
            return self._assemble(actions)
        except _INTERRUPTS:
            self._stepper.interrupted(steps)
            raise
        finally:
            self._busy = False

    async def restart(self, done: ArrayLike, *, seeds: ArrayLike | None = None) -> None:
        """Starts new episodes where `done` is true. `seeds` has one for each of those lanes, or
        one for every lane.
        """
        self._check_free()
        lanes = np.asarray(done)
        if lanes.dtype != bool or lanes.shape != self._stepper.steps.shape:
            raise InvalidInputError(
                f"restart takes a mask, bool[{len(self._stepper.steps)}], "
                f"not {describe(lanes.dtype, lanes.shape)}"
            )
        if np.count_nonzero(lanes):
            self._stepper.start(lanes, _seeds(seeds, lanes))


class AsyncConnection:
    """A route on a server. Any number of episodes and sets of lanes may run on it at once."""

    def __init__(
        self,
        model: RuntimeModel,
        playback: Playback,
        waiter: Waiter,
        action_space: Any = None,
    ) -> None:
        self.model, self._assemble = model, assembler(action_space)
        self._playback, self._waiter = playback, waiter

    @classmethod
    async def open(cls, address: str | Sequence[str], options: Options, waiter: Waiter) -> Self:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"connect() got an unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = dict(options)
        action_space = given.pop("action_space", None)
        spaces = to_spaces(given.pop("observation_space", None), action_space)
        playback = Playback(
            **{key: given.pop(key) for key in ("horizon", "prefetch", "ensemble") if key in given}
        )
        terms = Terms(spaces, playback, given.pop("pin_version", False))
        endpoint = Endpoint.parse(
            address if isinstance(address, str) else ",".join(address), **given
        )
        return cls(await open_remote(endpoint, terms, waiter), playback, waiter, action_space)

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    def episode(self, seed: int | None = None) -> AsyncEpisode:
        """The seed decides a sampling policy's noise. Without one the noise is fresh."""
        seeds = None if seed is None else [seed]
        return AsyncEpisode(self._stepper(1), self.spec, seeds, self._assemble)

    def lanes(self, count: int, seeds: ArrayLike | None = None) -> AsyncLanes:
        if count < 1:
            raise InvalidInputError(f"there must be at least one lane, not {count}")
        return AsyncLanes(self._stepper(count), self.spec, seeds, self._assemble)

    async def close(self) -> None:
        await self.model.release_adapter(RELEASE_TIMEOUT_S)

    def _stepper(self, num_lanes: int) -> Stepper:
        return Stepper(self.model, num_lanes, self._playback, self._waiter)


@contextlib.asynccontextmanager
async def connect_async(
    address: str | Sequence[str], **options: Unpack[Options]
) -> AsyncGenerator[AsyncConnection]:
    """As `connect`, with `async with` and `await`."""
    connection = await AsyncConnection.open(address, options, OnLoop())
    try:
        yield connection
    finally:
        await connection.close()


def _seeds(seeds: ArrayLike | None, lanes: Array) -> Array | None:
    if seeds is None:
        return None
    # As Python's integers, since NumPy makes floats of a list that spans 2^63.
    values, count = np.asarray(seeds, object), np.count_nonzero(lanes)
    whole = all(isinstance(seed, Integral) and 0 <= int(seed) < 2**64 for seed in values.flat)
    if not whole or values.shape not in ((count,), lanes.shape):
        raise InvalidInputError(f"expected {count} seeds from 0 to 2^64 - 1, got {str(seeds)[:80]}")
    return (values[lanes] if values.shape == lanes.shape else values).astype(np.uint64)
