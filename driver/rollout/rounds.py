"""One round: deals episodes out to workers, starts them together, and sees them to their end."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...core.errors import (
    BackendFailedError,
    DeadlineExceededError,
    EpisodeLostError,
    MotorpoolError,
    OverloadedError,
    UnreachableError,
)
from ...core.specs import Array
from .launchers import Launcher
from .messages import Assignment, Opened, Report, WorkerLostError
from .worker import Handle

MAX_DEFAULT_LANES = 64
"""For each worker: enough that a message's fixed cost is small beside its envs' steps."""

_STUCK_S = 5.0
_TRANSIENT = (
    BackendFailedError,
    DeadlineExceededError,
    EpisodeLostError,
    OverloadedError,
    UnreachableError,
    WorkerLostError,
)
"""Errors after which running again may succeed. Any other ends the run."""


@dataclass(frozen=True)
class Loss:
    """A worker stopped early."""

    error: MotorpoolError
    in_flight: list[int]


def deal(base: Assignment, episodes: Array, launcher: Launcher) -> list[Assignment]:
    """Shares out the episodes, and the lanes, as evenly as they go."""
    settings, vector = base.settings, any(task.vector for task in base.tasks)
    wanted = settings.workers or (1 if vector else None)
    workers = max(
        1, min(launcher.num_workers(wanted), len(episodes), settings.lanes or len(episodes))
    )
    # Timed episodes get one lane a worker, since other lanes would use up their time.
    by_the_clock = settings.rate_hz or settings.max_episode_s
    lanes = settings.lanes or workers * (1 if by_the_clock else MAX_DEFAULT_LANES)
    if len(base.tasks) > 1:
        episodes = episodes[np.argsort(episodes % len(base.tasks), kind="stable")]
    return [
        replace(
            base,
            number=number,
            workers=workers,
            episodes=episodes[number::workers],
            lanes=1 if base.alone else len(range(number, lanes, workers)),
            flexible=settings.lanes is None,
        )
        for number in range(workers)
    ]


class Round:
    def __init__(
        self, on_opened: Callable[[Opened], None], on_report: Callable[[Report], None]
    ) -> None:
        """Either callback may raise, to end the run."""
        self._on_opened, self._on_report = on_opened, on_report
        self.losses: list[Loss] = []
        self.lanes = 0
        self.started_at: float | None = None

    async def play(self, assignments: Sequence[Assignment], launcher: Launcher) -> None:
        handles: list[Handle] = []
        barrier = asyncio.Barrier(len(assignments))
        try:
            async with asyncio.TaskGroup() as workers:
                for assignment in assignments:
                    handles.append(launcher.launch(assignment))
                    workers.create_task(self._drive(handles[-1], assignment, barrier))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await asyncio.gather(*(handle.close() for handle in handles))

    async def _drive(
        self, handle: Handle, assignment: Assignment, barrier: asyncio.Barrier
    ) -> None:
        opened = await self._prepare(handle, assignment)
        await barrier.wait()
        if opened is None:
            return
        self.started_at = self.started_at or time.perf_counter()
        self.lanes += opened.lanes
        reported = np.zeros(int(assignment.episodes.max(initial=0)) + 1, bool)
        silence = asyncio.timeout_at(_stuck_at(assignment))

        def receive(report: Report) -> None:
            nonlocal opened
            if not silence.expired():
                silence.reschedule(None if report.moving_on else _stuck_at(assignment))
            if report.opened is not None:
                self._on_opened(opened := report.opened)
            for result in (*report.results, *(setback.result for setback in report.setbacks)):
                reported[result.number] = True
            self._on_report(report)

        try:
            try:
                async with silence:
                    await handle.run(receive)
            except TimeoutError:
                raise WorkerLostError("a worker was stuck far past max-episode-s") from None
        except _TRANSIENT as error:
            # Episodes start in order, so the first unreported ones were those in the lanes.
            in_flight = assignment.episodes[~reported[assignment.episodes]][: opened.lanes]
            self.losses.append(Loss(error, in_flight.tolist()))

    async def _prepare(self, handle: Handle, assignment: Assignment) -> Opened | None:
        try:
            opened = await handle.prepare()
        except _TRANSIENT as error:
            if not assignment.again:
                raise  # In the first round, this is a mistake such as a wrong address.
            self.losses.append(Loss(error, []))
            return None
        self._on_opened(opened)
        return opened


def _stuck_at(assignment: Assignment) -> float | None:
    """When to give up on a worker that reports nothing more. Without a cap, no step is too long."""
    cap_s = assignment.settings.max_episode_s
    return None if cap_s is None else asyncio.get_running_loop().time() + 2 * cap_s + _STUCK_S
