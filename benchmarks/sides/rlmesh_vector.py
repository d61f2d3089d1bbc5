"""RLMesh's own loop for a vector env. In each worker, it reaches the envs over loopback gRPC."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from ..forward import Forward
from ..loads import make_env
from . import Job, Outcome
from .rlmesh import Model


def rollout(job: Job, wait_for_start: Callable[[], float]) -> Outcome:
    forward, seeds, times = Forward(job), job.seeds(job.process), []

    class Policy(Model):
        def predict_batch(self, observations: np.ndarray) -> np.ndarray:
            return forward(observations.astype(np.float32))

    class Envs(SyncVectorEnv):
        def reset(self, **_: Any) -> Any:
            """RLMesh takes no seeds for envs that reset themselves."""
            times.append(time.monotonic())
            return super().reset(seed=list(seeds))

        def step(self, actions: np.ndarray) -> Any:
            *results, _ = super().step(actions)
            times.append(time.monotonic())
            return *results, {}  # No other side sends the infos.

    envs = Envs([functools.partial(make_env, job.load.env)] * len(seeds), copy=False)
    wait_for_start()
    episodes = sorted(Policy().run(envs, episodes=len(seeds)).episodes, key=lambda e: e.index)
    return Outcome(
        rows=sum(episode.steps for episode in episodes),
        start=times[0],
        end=times[-1],
        latencies_s=[],
        returns=[episode.reward for episode in episodes],
    )
