"""vla-eval's server, on uvloop, and its stock client.

The settings `batch` and `wait_s` turn its batching on. With `inline`, the model is instead a
subclass of its lowest-level server, and runs on the event loop.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
import uvloop
from vla_eval.connection import Connection
from vla_eval.model_servers.base import ModelServer
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.model_servers.serve import serve_async

from ..forward import Forward
from . import TOKEN, AsyncAct, Job, Observation, as_map, from_map

Message = dict[str, Any]


def serve(job: Job) -> None:
    forward, settings = Forward(job), job.settings

    class Inline(ModelServer):
        async def on_observation(self, obs: Message, ctx: Any) -> None:
            await ctx.send_action({"actions": forward(from_map(obs))})

    class Predicting(PredictModelServer):
        def predict(self, obs: Message, ctx: Any) -> Message:
            return {"actions": forward(from_map(obs))}

        def predict_batch(self, obs_batch: list[Message], ctx_batch: Any) -> list[Message]:
            return [{"actions": row} for row in forward(np.array([*map(from_map, obs_batch)]))]

    batching = {"max_batch_size": settings.get("batch", 1), "max_wait_time": settings.get("wait_s")}
    host, port = job.address.split(":")
    server = Inline() if settings.get("inline") else Predicting(**batching)
    uvloop.run(serve_async(server, host, int(port)))


@contextlib.asynccontextmanager
async def connect_async(job: Job) -> AsyncGenerator[AsyncAct]:
    async with Connection(f"ws://anyone:{TOKEN}@{job.address}") as connection:
        await connection.start_episode({"task": {}})

        async def act(observation: Observation) -> np.ndarray:
            return (await connection.act(as_map(observation)))["actions"]

        yield act
        await connection.end_episode({})
