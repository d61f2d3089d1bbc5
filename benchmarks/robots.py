"""One-robot clients on Go1, each with its own connection, against a bare grpc.aio batching loop."""

import asyncio
import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

import grpc
import numpy as np
import uvloop

from motorpool.driver import connect, connect_async
from motorpool.driver.link import CHANNEL_OPTIONS
from tests.support import released

from .harness import TOKEN, Figure, bare_session, interleaved, production_server, share

POLICY = released.model("playground_go1")
OBSERVATION = np.random.default_rng(0).normal(size=48).astype(np.float32)

Act = Callable[[np.ndarray], Awaitable[np.ndarray]]
Robot = Callable[[str], contextlib.AbstractAsyncContextManager[Act]]


@contextlib.asynccontextmanager
async def our_robot(address: str, transport: str = "auto") -> AsyncGenerator[Act]:
    async with (
        connect_async(address, token=TOKEN, transport=transport) as policy,
        policy.episode() as episode,
    ):
        yield episode.act


@contextlib.asynccontextmanager
async def bare_robot(address: str) -> AsyncGenerator[Act]:
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        call = channel.stream_stream("/bare/Act")()

        async def act(observation: np.ndarray) -> np.ndarray:
            await call.write(observation.tobytes())
            return np.frombuffer(await call.read(), np.float32)

        yield act
        await call.done_writing()
        await call.code()


async def steps_per_s(robot: Robot, address: str, count: int, expected: np.ndarray) -> float:
    async def play(act: Act, until: float) -> int:
        steps = 0
        while time.perf_counter() < until:
            action, steps = await act(OBSERVATION), steps + 1
        np.testing.assert_array_equal(action, expected)
        return steps

    async with contextlib.AsyncExitStack() as stack:
        robots = [await stack.enter_async_context(robot(address)) for _ in range(count)]
        for duration_s in (0.3, 1.5):  # The first warms up.
            start = time.perf_counter()
            steps = await asyncio.gather(*(play(act, start + duration_s) for act in robots))
        return sum(steps) / (time.perf_counter() - start)


def blocking_latency(address: str, transport: str) -> Figure:
    with connect(address, token=TOKEN, transport=transport) as policy, policy.episode() as episode:
        times = []
        for _ in range(4000):
            start = time.perf_counter()
            episode.act(OBSERVATION)
            times.append(time.perf_counter() - start)
    median, p99 = np.percentile(times[500:], [50, 99]) * 1e6
    return Figure(
        f"one robot, blocking client, transport {transport}, median",
        median,
        "{:.0f} µs",
        f"p99 {p99:.0f} µs",
    )


def run() -> Iterator[Figure]:
    expected = bare_session(POLICY).run(None, {"obs": OBSERVATION[None]})[0][0]
    command = [sys.executable, "-m", "benchmarks.bare_server", str(POLICY)]
    with (
        production_server(POLICY) as server,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        sides = {
            "ours": (our_robot, server.address),
            "grpc": (functools.partial(our_robot, transport="grpc"), server.address),
            "bare": (bare_robot, bare.stdout.readline().strip()),
        }
        trials = {
            name: lambda s=side: runner.run(steps_per_s(*s, 32, expected))
            for name, side in sides.items()
        }
        rates = interleaved(trials, 5)
        yield share(
            "32 one-robot clients, of bare grpc.aio", rates["ours"], rates["bare"], "steps/s", 0.70
        )
        yield share(
            "32 one-robot clients over gRPC alone", rates["grpc"], rates["bare"], "steps/s", None
        )
        for transport in ("auto", "grpc"):
            yield blocking_latency(server.address, transport)
