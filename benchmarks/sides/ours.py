"""motorpool's clients, with their defaults but for the settings `transport` and `compress`."""

import contextlib
import json
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from pathlib import Path
from typing import Any

from motorpool import driver
from tests.support.processes import motorpool

from . import TOKEN, Act, AsyncAct, Job, Outcome


@contextlib.contextmanager
def connect(job: Job) -> Generator[Act]:
    with driver.connect(job.address, **_options(job)) as policy, _begin(policy, job) as running:
        yield running.act


@contextlib.asynccontextmanager
async def connect_async(job: Job) -> AsyncGenerator[AsyncAct]:
    async with (
        driver.connect_async(job.address, **_options(job)) as policy,
        _begin(policy, job) as running,
    ):
        yield running.act


@contextlib.asynccontextmanager
async def episodes(job: Job) -> AsyncGenerator[Callable[[], Awaitable[AsyncAct]]]:
    async with (
        driver.connect_async(job.address, **_options(job)) as policy,
        contextlib.AsyncExitStack() as running,
    ):

        async def begin() -> AsyncAct:
            await running.aclose()
            return (await running.enter_async_context(policy.episode())).act

        yield begin


def rollout(job: Job, wait_for_start: Callable[[], float]) -> Outcome:
    """`motorpool rollout`, with a worker for each client, and its own figure for the rate."""
    load, lanes = job.load, job.load.clients * job.load.lanes
    policy = f"grpc://{job.address}" if job.address else load.model.released
    transport = ("--transport", job.settings["transport"]) if "transport" in job.settings else ()
    start = wait_for_start()
    with tempfile.TemporaryDirectory() as out:
        motorpool(
            *("rollout", load.env, "--policy", policy, "--out", out, *transport),
            *("--episodes", lanes, "--lanes", lanes, "--workers", load.clients),
            env={"MOTORPOOL_TOKEN": TOKEN},
        )
        episodes = [*map(json.loads, Path(out, "episodes.jsonl").read_text().splitlines())]
        summary = json.loads(Path(out, "summary.json").read_text())
    return Outcome(
        rows=summary["steps"],
        start=start,
        end=start + summary["steps"] / summary["steps_per_s"],
        latencies_s=[],
        returns=[episode["return"] for episode in sorted(episodes, key=lambda e: e["seed"])],
    )


def _options(job: Job) -> dict[str, Any]:
    given = {key: job.settings[key] for key in ("transport", "compress") if key in job.settings}
    return {"token": TOKEN} | given


def _begin(policy: Any, job: Job) -> Any:
    return policy.episode() if job.load.lanes is None else policy.lanes(job.load.lanes)
