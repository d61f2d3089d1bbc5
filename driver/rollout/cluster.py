"""Workers as Ray actors. Nothing else in the driver imports Ray."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

import ray
import ray.exceptions

from ...core.errors import InvalidInputError, MotorpoolError
from .launchers import Launcher
from .messages import Assignment, Opened, Report, WorkerLostError
from .worker import Handle, Worker, portable

_EXIT_S = 3.0


class RayCluster(Launcher):
    """Each worker takes one CPU. Envs and local policies must be at the same paths everywhere."""

    def __init__(self, address: str) -> None:
        if not ray.is_initialized():
            try:
                ray.init(address=address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise InvalidInputError(f"no Ray cluster answers at {address}: {error}") from None

    def num_workers(self, wanted: int | None) -> int:
        # Actors beyond the CPUs would wait for ever. They are counted anew, as nodes get lost.
        if not (cpus := _num_cpus()):
            raise InvalidInputError("the Ray cluster has no CPUs")
        return min(wanted or cpus, cpus)

    def launch(self, assignment: Assignment) -> Handle:
        remote: Any = ray.remote(_Actor)
        return _ActorHandle(
            remote.options(num_cpus=1, scheduling_strategy="SPREAD").remote(assignment),
            assignment.workers,
        )


class _Actor:
    """Errors are returned, since Ray would wrap raised ones in types of its own."""

    def __init__(self, assignment: Assignment) -> None:
        self._worker = Worker(assignment)
        self._playing: asyncio.Task[None] | None = None

    async def prepare(self) -> Opened | MotorpoolError:
        try:
            return await self._worker.prepare()
        except Exception as error:
            return portable(error)

    async def run(self) -> AsyncIterator[Report | MotorpoolError]:
        reports: asyncio.Queue[Report | None] = asyncio.Queue()
        self._playing = asyncio.create_task(self._worker.run(reports.put_nowait))
        self._playing.add_done_callback(lambda _: reports.put_nowait(None))
        while (report := await reports.get()) is not None:
            yield report
        try:
            await self._playing
        except Exception as error:
            yield portable(error)

    async def close(self) -> None:
        if self._playing is not None:
            self._playing.cancel()
        await self._worker.close()


class _ActorHandle(Handle):
    def __init__(self, actor: Any, num_workers: int) -> None:
        self._actor, self._num_workers = actor, num_workers

    async def prepare(self) -> Opened:
        preparing = asyncio.wrap_future(self._actor.prepare.remote().future())
        try:
            while not (await asyncio.wait([preparing], timeout=1))[0]:
                # Ray takes a while to notice a lost node, and would then keep this pending.
                if _num_cpus() < self._num_workers:
                    raise WorkerLostError("the Ray cluster shrank while workers were starting")
        finally:
            preparing.cancel()
        with _losing_the_worker():
            return _checked(preparing.result())

    async def run(self, send: Callable[[Report], None]) -> None:
        with _losing_the_worker():
            async for reference in self._actor.run.remote():
                send(_checked(await reference))

    async def close(self) -> None:
        try:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(self._actor.close.remote(), _EXIT_S)
        finally:
            ray.kill(self._actor)


def _num_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def _checked(reply: Any) -> Any:
    if isinstance(reply, MotorpoolError):
        raise reply
    return reply


@contextlib.contextmanager
def _losing_the_worker() -> Generator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise WorkerLostError(f"a Ray worker was lost ({type(error).__name__})") from error
