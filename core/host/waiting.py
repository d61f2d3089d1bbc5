"""Two ways to wait, so that the client is written once, as coroutines.

Under `OnLoop` they are ordinary asyncio code. Under `OnThreads` every wait blocks instead of
suspending, so `finish` runs one to its end with no event loop. That works in any thread and in a
notebook, and spares the blocking client a hop to a loop's thread on every step.
"""

import abc
import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from . import forking

T = TypeVar("T")

Pending: TypeAlias = Callable[[], Awaitable[T]]
"""Waits for background work's result. It may be called again, and cancelling it is harmless."""


class Waiter(abc.ABC):
    @abc.abstractmethod
    def start(self, work: Coroutine[Any, Any, T]) -> Pending[T]:
        """Runs work in the background."""

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abc.abstractmethod
    async def compute(self, work: Callable[[], T]) -> T:
        """Runs long work that never waits, without holding up other callers."""

    @abc.abstractmethod
    async def let_run(self) -> None:
        """Lets started work get as far as its first real wait, which `compute` is not."""


class OnLoop(Waiter):
    def __init__(self) -> None:
        self._computing: set[asyncio.Future[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> Pending[T]:
        task = asyncio.create_task(work)
        return lambda: asyncio.shield(task)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def compute(self, work: Callable[[], T]) -> T:
        future = asyncio.get_running_loop().run_in_executor(None, work)
        self._computing.add(future)
        try:
            return await future
        finally:
            self._computing.remove(future)

    async def let_run(self) -> None:
        # A predict needs one turn of the loop to start, and another for a queue to send it on.
        earlier = self._computing.copy()
        await asyncio.sleep(0)
        if begun := self._computing - earlier:
            await asyncio.wait(begun)
        await asyncio.sleep(0)


class OnBusyLoop(OnLoop):
    """For a loop that also steps simulators. It computes inline, since a thread's result would have
    to wait for their steps.
    """

    async def compute(self, work: Callable[[], T]) -> T:
        return work()


class OnThreads(Waiter):
    def __init__(self) -> None:
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self._threads = ThreadPoolExecutor(256, thread_name_prefix="motorpool")

    def start(self, work: Coroutine[Any, Any, T]) -> Pending[T]:
        future = self._threads.submit(finish, work)

        async def result() -> T:
            return future.result()

        return result

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def compute(self, work: Callable[[], T]) -> T:
        return work()

    async def let_run(self) -> None:
        pass


def finish(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value
    work.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")
