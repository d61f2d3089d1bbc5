"""Starts the fronts on one dispatch, and stops them in order."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog

from ..core.errors import InvalidInputError
from ..core.model import RuntimeModel
from ..engine import DeviceChoice
from .admin import Admin, log_loaded
from .dispatch import Dispatch
from .fronts.grpc import GrpcFront
from .fronts.grpcio import GrpcioFront
from .limits import Limits
from .security import Address, Security

log = structlog.get_logger()


@dataclass(frozen=True)
class Listener:
    address: Address
    alias: str | None = None
    """The model for clients that name none."""

    @classmethod
    def parse(cls, text: str) -> "Listener":
        alias, _, address = text.rpartition("=")
        return cls(Address.parse(address), alias or None)


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Address
    http: Address | None = None
    openpi: Listener | None = None
    vla_eval: Listener | None = None
    openpi_episodes: str | None = None
    openpi_metadata: Mapping[str, Any] | None = None
    renames: Mapping[str, str] = field(default_factory=dict[str, str])
    """The policy's key for each of a WebSocket client's that differs."""
    limits: Limits = field(default_factory=Limits)
    security: Security = field(default_factory=Security)
    models_dir: Path | None = None
    device: DeviceChoice = "auto"
    """For the models that are loaded while serving."""
    drain_s: float = 10.0
    grpcio_only: bool = False

    def __post_init__(self) -> None:
        ports = [port.address for port in (self.openpi, self.vla_eval) if port]
        for address in filter(None, (self.listen, self.http, *ports)):
            self.security.check_listening(address)
        if self.openpi is None and (self.openpi_episodes or self.openpi_metadata is not None):
            raise InvalidInputError("--openpi-episodes and --openpi-metadata need --openpi")
        if self.renames and not ports:
            raise InvalidInputError("--rename is for the clients of --openpi and --vla-eval")
        if self.models_dir is not None and not self.models_dir.is_dir():
            raise InvalidInputError(f"--models-dir: {self.models_dir} isn't a folder")
        if self.models_dir is not None and not self.security.admin_tokens:
            raise InvalidInputError(
                "--models-dir needs --admin-token-file or MOTORPOOL_ADMIN_TOKEN"
            )


@dataclass(frozen=True)
class Server:
    dispatch: Dispatch
    grpc: GrpcFront | GrpcioFront
    addresses: dict[str, str]
    """Where each front listens."""


@contextlib.asynccontextmanager
async def running(models: Mapping[str, RuntimeModel], settings: Settings) -> AsyncGenerator[Server]:
    """Serves the models, by alias, on this event loop."""
    dispatch = Dispatch(settings.limits)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(dispatch.close)
        for alias in models:
            log_loaded(dispatch.serve(alias, models[alias]))
        admin = Admin(dispatch, settings.models_dir, settings.device)
        grpc = (GrpcioFront if settings.grpcio_only else GrpcFront)(
            dispatch, admin, settings.security
        )
        stack.push_async_callback(grpc.stop)
        addresses = {"grpc": str(await grpc.start(settings.listen))}
        for name, front, address in _other_fronts(dispatch, settings):
            stack.push_async_callback(front.stop)
            addresses[name] = str(await front.start(address))
        stack.callback(asyncio.create_task(_expire_idle(dispatch)).cancel)
        yield Server(dispatch, grpc, addresses)


def _other_fronts(dispatch: Dispatch, settings: Settings) -> Iterator[tuple[str, Any, Address]]:
    """Each is imported only if it is wanted, to keep the start quick."""
    security, renames = settings.security, settings.renames
    if settings.http is not None:
        from .fronts.http import HttpFront

        yield "http", HttpFront(dispatch, security), settings.http
    if (port := settings.openpi) is not None:
        from .fronts.openpi import OpenpiFront, OpenpiSettings

        dialect = OpenpiSettings(
            episodes=settings.openpi_episodes, metadata=settings.openpi_metadata
        )
        yield "openpi", OpenpiFront(dispatch, security, port.alias, renames, dialect), port.address
    if (port := settings.vla_eval) is not None:
        from .fronts.vla_eval import VlaEvalFront

        yield "vla_eval", VlaEvalFront(dispatch, security, port.alias, renames), port.address


async def serve(models: dict[str, RuntimeModel], settings: Settings) -> None:
    """Serves until a signal. SIGTERM drains first; SIGINT, or a second signal, doesn't.

    It empties `models`, so that one which is replaced or unloaded later can be freed.
    """
    with contextlib.suppress(ValueError, OSError):  # The usual 1,024 would cap the clients.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with running(models, settings) as server:
        models.clear()
        gc.freeze()  # What start-up made lives on, so no collection need pause to look at it.
        gc.set_threshold(20_000)  # By default, a few hundred waiting requests set one off.
        log.info("ready", **server.addresses)
        if await signals.get() == signal.SIGTERM:
            log.info("draining", at_most_s=settings.drain_s)
            server.dispatch.ledger.closed = True
            await server.grpc.stop_being_ready()
            ends = [
                asyncio.create_task(server.dispatch.drain()),
                asyncio.create_task(signals.get()),
            ]
            await asyncio.wait(ends, timeout=settings.drain_s, return_when=asyncio.FIRST_COMPLETED)
            for task in ends:
                task.cancel()
    log.info("stopped")


async def _expire_idle(dispatch: Dispatch) -> None:
    while True:
        await asyncio.sleep(dispatch.limits.idle_expiry_s)
        dispatch.expire_idle()
