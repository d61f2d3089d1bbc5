"""Starts the fronts on one dispatch, and stops them in order."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from ..core.errors import InvalidInputError
from ..core.model import RuntimeModel
from ..engine import DeviceChoice
from .admin import Admin, log_loaded
from .dispatch import Dispatch
from .grpc_front import GrpcFront
from .limits import Limits
from .local_front import LocalFront
from .security import Address, Security

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Address
    http: Address | None = None
    limits: Limits = field(default_factory=Limits)
    security: Security = field(default_factory=Security)
    models_dir: Path | None = None
    device: DeviceChoice = "auto"
    """For the models that are loaded while serving."""
    drain_s: float = 10.0

    def __post_init__(self) -> None:
        for address in filter(None, (self.listen, self.http)):
            self.security.check_listening(address)
        if self.models_dir is not None and not self.models_dir.is_dir():
            raise InvalidInputError(f"--models-dir: {self.models_dir} isn't a folder")
        if self.models_dir is not None and not self.security.admin_tokens:
            raise InvalidInputError(
                "--models-dir needs --admin-token-file or MOTORPOOL_ADMIN_TOKEN"
            )


@dataclass(frozen=True)
class Server:
    dispatch: Dispatch
    grpc: GrpcFront
    addresses: dict[str, str]
    """Where each front listens."""


@contextlib.asynccontextmanager
async def running(models: Mapping[str, RuntimeModel], settings: Settings) -> AsyncGenerator[Server]:
    """Serves the models, by alias, on this event loop."""
    dispatch = Dispatch(settings.limits)
    for alias in models:
        log_loaded(dispatch.registry.register(alias, models[alias]))
    async with contextlib.AsyncExitStack() as stack:
        admin = Admin(dispatch, settings.models_dir, settings.device)
        local = None
        if sys.platform == "linux" and settings.security.tls is None:
            local = LocalFront(dispatch)
            stack.push_async_callback(local.stop)
            await local.start()
        grpc = GrpcFront(dispatch, admin, settings.security, local)
        stack.push_async_callback(grpc.stop)
        addresses = {"grpc": str(await grpc.start(settings.listen))}
        if settings.http is not None:
            from .http_front import HttpFront  # aiohttp is slow to import.

            http = HttpFront(dispatch, settings.security)
            stack.push_async_callback(http.stop)
            addresses["http"] = str(await http.start(settings.http))
        stack.callback(asyncio.create_task(_expire_idle(dispatch)).cancel)
        yield Server(dispatch, grpc, addresses)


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
        log.info("ready", **server.addresses)
        if await signals.get() == signal.SIGTERM:
            log.info("draining", at_most_s=settings.drain_s)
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
        await dispatch.expire_idle()
