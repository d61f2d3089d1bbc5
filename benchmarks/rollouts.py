"""HalfCheetah rollouts on 128 lanes, against plain loops with the model in process."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tests.support import released
from tests.support.processes import motorpool

from .harness import TOKEN, Figure, bare_session, interleaved, production_server, share

POLICY = released.model("sb3_sac_halfcheetah")
WORKERS, LANES, STEPS = 2, 128, 1000


def _plain_loop(worker: int, barrier: Any, results: Any) -> None:
    import gymnasium
    import mujoco

    mujoco.set_mju_user_warning(lambda _: None)
    session, seeds = bare_session(POLICY), range(worker, LANES, WORKERS)
    envs = [gymnasium.make("HalfCheetah-v5", disable_env_checker=True) for _ in seeds]
    returns = [0.0] * len(envs)
    barrier.wait()
    start = time.monotonic()
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    for _ in range(STEPS):
        (actions,) = session.run(None, {"input": np.array(observations, np.float32)})
        for lane, env in enumerate(envs):
            observations[lane], reward, _, _, _ = env.step(actions[lane])
            returns[lane] += reward
    results.put((start, time.monotonic(), dict(zip(seeds, returns, strict=True))))


def run() -> Iterator[Figure]:
    expected: dict[int, float] = {}

    def limit() -> float:
        context = multiprocessing.get_context("spawn")
        barrier, results = context.Barrier(WORKERS), context.Queue()
        workers = [
            context.Process(target=_plain_loop, args=(w, barrier, results)) for w in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        starts, ends, returns = zip(*(results.get() for _ in workers), strict=True)
        for worker, part in zip(workers, returns, strict=True):
            worker.join()
            expected.update(part)
        return LANES * STEPS / (max(ends) - min(starts))

    def rollout(policy: object, *options: str) -> float:
        with tempfile.TemporaryDirectory() as out:
            motorpool(
                *("rollout", "HalfCheetah-v5", "--policy", policy, "--out", out, *options),
                *("--episodes", LANES, "--lanes", LANES, "--workers", WORKERS),
                env={"MOTORPOOL_TOKEN": TOKEN},
            )
            lines = map(json.loads, Path(out, "episodes.jsonl").read_text().splitlines())
            if {line["seed"]: line["return"] for line in lines} != expected:
                raise AssertionError("the returns differ from the plain loop's")
            return json.loads(Path(out, "summary.json").read_text())["steps_per_s"]

    with production_server(POLICY) as server:
        trials = {
            "limit": limit,
            "served": lambda: rollout(server.url),
            "grpc": lambda: rollout(server.url, "--transport", "grpc"),
            "local": lambda: rollout(POLICY),
        }
        rates = interleaved(trials, 7)
    yield share("served rollout, of the limit", rates["served"], rates["limit"], "steps/s", 0.75)
    yield share("served rollout over gRPC alone", rates["grpc"], rates["limit"], "steps/s", None)
    yield share("local rollout, of the limit", rates["local"], rates["limit"], "steps/s", None)
