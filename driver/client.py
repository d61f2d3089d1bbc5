"""The blocking client. Each method runs its asyncio twin, whose docstring is the contract."""

import uuid
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar, Unpack

from numpy.typing import ArrayLike

from ..core.host.waiting import OnThreads, finish
from ..core.rows import Prediction
from ..core.specs import ModelSpec
from .aio import AsyncConnection, AsyncEpisode, AsyncLanes, Options

_Twin = TypeVar("_Twin", AsyncConnection, AsyncEpisode, AsyncLanes)


class _Blocking(Generic[_Twin]):
    def __init__(self, twin: _Twin) -> None:
        self._twin: _Twin = twin

    def close(self) -> None:
        finish(self._twin.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Episode(_Blocking[AsyncEpisode]):
    """One robot."""

    @property
    def id(self) -> uuid.UUID:
        return self._twin.id

    @property
    def last_reply(self) -> Prediction:
        return self._twin.last_reply

    def act(self, observation: Any) -> Any:
        """The action for an array, or a dict of arrays by name. Neither has a batch axis."""
        return finish(self._twin.act(observation))


class Lanes(_Blocking[AsyncLanes]):
    """A vectorised simulator: one episode in each lane."""

    @property
    def last_reply(self) -> Prediction:
        return self._twin.last_reply

    def act(self, observations: Any) -> Any:
        """An action for each lane. Raises LaneError if only some failed."""
        return finish(self._twin.act(observations))

    def restart(self, done: ArrayLike, *, seeds: ArrayLike | None = None) -> None:
        """Starts new episodes in the lanes that a boolean mask marks."""
        finish(self._twin.restart(done, seeds=seeds))


class Connection(_Blocking[AsyncConnection]):
    """A route on a server. Threads may share it, each with its own episodes or lanes."""

    @property
    def spec(self) -> ModelSpec:
        return self._twin.spec

    def episode(self, seed: int | None = None) -> Episode:
        return Episode(self._twin.episode(seed))

    def lanes(self, count: int, seeds: ArrayLike | None = None) -> Lanes:
        return Lanes(self._twin.lanes(count, seeds))


def connect(address: str | Sequence[str], **options: Unpack[Options]) -> Connection:
    """Resolves a route at HOST:PORT or grpc[s]://HOST:PORT[/ALIAS], or on several replicas."""
    return Connection(finish(AsyncConnection.open(address, options, OnThreads())))
