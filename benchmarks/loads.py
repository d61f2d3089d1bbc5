"""The loads, which drive every side's client alike. They run in that side's environment."""

import asyncio
import contextlib
import functools
import gc
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np
import uvloop

from .answers import CYCLE, Answers
from .sides import Job, Load, Outcome

Exchange = Callable[[object], Any]
"""Sends the benchmark a message, and waits for its reply."""


def serve(side: ModuleType, exchange: Exchange) -> None:
    """For each job: says "ready", is told when to start, says "done", and gives the outcome.

    Clients stay connected from one job to the next, and their episodes go on.
    """

    def wait_for_start() -> float:
        gc.freeze()  # Or a full collection of what was imported would land in some turns' p99.
        return exchange("ready")

    clients: list[_Client] = []
    outcome, runner = None, asyncio.Runner(loop_factory=uvloop.new_event_loop)
    while job := exchange(outcome):
        if job.load.env is None:
            together = _on_threads if _blocks(side, job) else _on_loop
            wanted = job.own_clients
            surplus, new = clients[len(wanted) :], [_Client(i) for i in wanted[len(clients) :]]
            clients = clients[: len(wanted)] + new
            runner.run(together([c.close() for c in surplus] + [c.open(side, job) for c in new]))
            start = wait_for_start()
            runner.run(together([client.play(job.load, start) for client in clients]))
            exchange("done")
            outcome = _checked(clients, job.load)
        else:
            rollout = getattr(side, "rollout", functools.partial(_plain_rollout, side))
            outcome = rollout(job, wait_for_start)
            exchange("done")


def _blocks(side: ModuleType, job: Job) -> bool:
    return job.settings.get("blocking") or not hasattr(side, "connect_async")


class _Client:
    """It has its own connection, and shares the event loop or, if it blocks, has a thread."""

    def __init__(self, index: int) -> None:
        self.index, self._stack = index, contextlib.AsyncExitStack()

    async def open(self, side: ModuleType, job: Job) -> None:
        self._sleep, self._last_step = asyncio.sleep, None
        if steps := job.load.episode_steps:
            self._begin = await self._stack.enter_async_context(side.episodes(job))
            self._act = await self._begin()
            # First episodes differ in length, so that the robots' restarts are evenly spread.
            self._last_step = CYCLE - 1 + (steps - CYCLE) * self.index // job.load.clients
        elif _blocks(side, job):
            self._act = _awaitable(self._stack.enter_context(side.connect(job)))
            self._sleep = _awaitable(time.sleep)
        else:
            self._act = await self._stack.enter_async_context(side.connect_async(job))
        answers = Answers(job.load.model)
        self._observations = answers.observations(self.index, job.load.lanes)
        for step, observation in enumerate(self._observations):
            self.step, self.actions = step, await self._act(observation)
            answers.check(self.index, job.load.lanes, step, self.actions)

    async def play(self, load: Load, start: float) -> None:
        """On a schedule, latency counts from the tick's due time, however late it is sent."""
        self.asked, self.answered = [], []
        period_s, timed_from = load.period_s or 0, start + load.warm_up_s
        until, due = timed_from + load.duration_s, start + period_s * self.index / load.clients
        while (now := time.monotonic()) < until or not self.asked:
            if now < due:
                await self._sleep(due - now)
                now = time.monotonic()
            if self.step == self._last_step:
                self._act = await self._begin()
                self.step, self._last_step = 0, load.episode_steps - 1
            else:
                self.step += 1
            self.actions = await self._act(self._observations[self.step % CYCLE])
            if now >= timed_from:
                self.answered.append(time.monotonic())
                # The event loop's timers can fire early, which must not count as speed.
                self.asked.append(min(due, now) if period_s else now)
            due += period_s

    async def close(self) -> None:
        await self._stack.aclose()


def _checked(clients: list[_Client], load: Load) -> Outcome:
    for client in clients:
        Answers(load.model).check(client.index, load.lanes, client.step, client.actions)
    asked = np.concatenate([client.asked for client in clients])
    answered = np.concatenate([client.answered for client in clients])
    return Outcome(
        rows=len(asked) * (load.lanes or 1),
        start=float(asked.min()),
        end=float(answered.max()),
        latencies_s=(answered - asked).tolist(),
    )


def _awaitable(function: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    async def call(argument: Any) -> Any:
        return function(argument)

    return call


async def _on_loop(coroutines: Sequence[Coroutine]) -> None:
    await asyncio.gather(*coroutines)


async def _on_threads(coroutines: Sequence[Coroutine]) -> None:
    """For coroutines that block, and so never suspend."""

    def finish(coroutine: Coroutine) -> None:
        with contextlib.suppress(StopIteration):
            coroutine.send(None)

    with ThreadPoolExecutor(len(coroutines) or 1) as pool:
        list(pool.map(finish, coroutines))


def make_env(name: str) -> Any:
    import gymnasium
    import mujoco

    mujoco.set_mju_user_warning(lambda _: None)
    return gymnasium.make(name, disable_env_checker=True)


def _plain_rollout(side: ModuleType, job: Job, wait_for_start: Callable[[], float]) -> Outcome:
    """One client's envs, batched by hand. Their episodes must all run to the time limit."""
    seeds = job.seeds(job.process)
    envs = [make_env(job.load.env) for _ in seeds]
    steps, returns, latencies_s = envs[0].spec.max_episode_steps, [0.0] * len(envs), []
    with side.connect(job) as act:
        wait_for_start()
        start = time.monotonic()
        observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        for _ in range(steps):
            asked = time.monotonic()
            actions = act(np.array(observations, np.float32))
            latencies_s.append(time.monotonic() - asked)
            for lane, env in enumerate(envs):
                observations[lane], reward, _, _, _ = env.step(actions[lane])
                returns[lane] += reward
        end = time.monotonic()
    return Outcome(
        rows=steps * len(envs),
        start=start,
        end=end,
        latencies_s=latencies_s,
        returns=[*map(float, returns)],
    )
