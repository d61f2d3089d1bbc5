"""Where workers run: in this process, or in processes of their own."""

import abc
import asyncio
import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...core.errors import InvalidInputError, MotorpoolError
from ...core.host import loops
from ...core.host.machine import usable_cpus
from .messages import Assignment, Opened, Report, WorkerLostError
from .worker import Handle, Worker, portable

_EXIT_S = 3.0


class Launcher(abc.ABC):
    @abc.abstractmethod
    def num_workers(self, wanted: int | None) -> int:
        """How many workers to run now."""

    @abc.abstractmethod
    def launch(self, assignment: Assignment) -> Handle: ...


class InProcess(Launcher):
    def num_workers(self, wanted: int | None) -> int:
        return 1

    def launch(self, assignment: Assignment) -> Handle:
        return Worker(assignment)


class Processes(Launcher):
    def num_workers(self, wanted: int | None) -> int:
        return wanted or usable_cpus()

    def launch(self, assignment: Assignment) -> Handle:
        return _Process(assignment)


class _Process(Handle):
    def __init__(self, assignment: Assignment) -> None:
        try:
            pickled = pickle.dumps(assignment)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InvalidInputError(
                f"workers need factories and step hooks that can be pickled ({error}); "
                "or set workers to 0"
            ) from None
        context = multiprocessing.get_context("spawn")  # gRPC and CUDA don't survive a fork.
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(far_end,), name="motorpool-worker")
        self._process.start()
        far_end.close()
        self._pickled = pickled
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="motorpool-worker")
        self._finished = False

    async def prepare(self) -> Opened:
        return await self._ask(self._pickled)

    async def run(self, send: Callable[[Report], None]) -> None:
        report = await self._ask(b"go")
        while report is not None:
            send(report)
            report = await self._ask(None)
        self._finished = True

    async def close(self) -> None:
        if not self._finished:
            self._process.terminate()
        try:
            await asyncio.to_thread(self._process.join, _EXIT_S)
        finally:
            _kill_group(self._process.pid or 0)  # The env may have started processes of its own.
            self._process.kill()
            self._process.join()
            self._thread.shutdown()
            self._pipe.close()

    async def _ask(self, message: bytes | None) -> Any:
        reply = await asyncio.wrap_future(self._thread.submit(self._send_and_receive, message))
        if isinstance(reply, MotorpoolError):
            raise reply
        return reply

    def _send_and_receive(self, message: bytes | None) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if message is not None:
                self._pipe.send_bytes(message)
            # The env's own children can keep the pipe open after the worker has died.
            while not self._pipe.poll(0.5):
                if not self._process.is_alive() and not self._pipe.poll():
                    raise EOFError
            return self._pipe.recv()
        self._process.join(1)
        return WorkerLostError(f"a worker died with exit code {self._process.exitcode}")


def _work(pipe: Any) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # Ctrl-C is the driver's to handle, and the group can be ended as one.
    threading.Thread(target=_end_with_the_driver, daemon=True).start()
    with contextlib.suppress(EOFError, OSError, asyncio.CancelledError):
        loops.run(_obey(pipe))


async def _obey(pipe: Any) -> None:
    loop, task, worker = asyncio.get_running_loop(), asyncio.current_task(), None
    assert task is not None
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        worker = Worker(pickle.loads(pipe.recv_bytes()))
        pipe.send(await worker.prepare())
        gc.freeze()  # The envs live on, so no collection need look at them.
        while not pipe.poll():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        pipe.recv_bytes()
        await worker.run(pipe.send)
        pipe.send(None)
    except Exception as error:
        pipe.send(portable(error))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if worker is not None:
            await worker.close()


def _end_with_the_driver() -> None:
    if (driver := multiprocessing.parent_process()) is not None:
        driver.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        _kill_group(os.getpid())


def _kill_group(leader: int) -> None:
    if leader and hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
