"""How a worker gets its model. The driver never imports the engine: it is handed a factory."""

import abc
import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from ...adapters.spaces.matched import MatchedModel
from ...core.errors import OverloadedError, UnreachableError
from ...core.host.waiting import OnBusyLoop
from ...core.model import RuntimeModel
from ...core.specs import ModelSpec, Playback, Spaces, Terms
from ..transport.endpoint import Endpoint
from ..transport.replicas import open_remote

_T = TypeVar("_T")


class PolicySource(abc.ABC):
    name: str

    @property
    def on_this_machine(self) -> bool:
        return True

    @abc.abstractmethod
    async def open(
        self, spaces: Spaces, playback: Playback, *, worker: int, patient: bool
    ) -> RuntimeModel:
        """A model that stays on one version. If `patient`, it waits for a server to come back."""

    def latest_spec(self, model: RuntimeModel) -> ModelSpec:
        """The model's spec, with whatever a probe has found since `open`."""
        return model.spec

    async def close(self, model: RuntimeModel, timeout_s: float, *, last: bool) -> None:
        """Releases what `open` gave. `last` is false if the worker has another task to come."""
        await model.release_adapter(timeout_s)


@dataclass
class Local(PolicySource):
    name: str
    make: Callable[[], RuntimeModel]
    owned: bool = True
    """False for a model that must outlive the worker, which its owner releases."""
    _model: RuntimeModel | None = None

    async def open(
        self, spaces: Spaces, playback: Playback, *, worker: int, patient: bool
    ) -> RuntimeModel:
        self._model = self._model or self.make()
        return MatchedModel(self._model, spaces, playback)

    def latest_spec(self, model: RuntimeModel) -> ModelSpec:
        return (self._model or model).spec

    async def close(self, model: RuntimeModel, timeout_s: float, *, last: bool) -> None:
        if last and self.owned:
            self._model = None
            await model.release_adapter(timeout_s)


@dataclass
class Served(PolicySource):
    name: str
    endpoint: Endpoint

    @property
    def on_this_machine(self) -> bool:
        return all(at.startswith(("127.", "localhost:", "[::1]")) for at in self.endpoint.addresses)

    async def open(
        self, spaces: Spaces, playback: Playback, *, worker: int, patient: bool
    ) -> RuntimeModel:
        terms = Terms(spaces, playback, pin_version=True)
        return await patiently(
            lambda: open_remote(self.endpoint, terms, OnBusyLoop(), first=worker),
            self.endpoint.reconnect_s * patient,
        )


async def patiently(connect: Callable[[], Awaitable[_T]], timeout_s: float) -> _T:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return await connect()
        except (UnreachableError, OverloadedError):
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.1)
