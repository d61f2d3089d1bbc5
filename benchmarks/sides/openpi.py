"""openpi's server and its stock client. The setting `uvloop` replaces the server's event loop."""

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any

import uvloop
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from openpi_server import WebsocketPolicyServer

from ..forward import Forward
from . import TOKEN, Act, Job, as_map, from_map


def serve(job: Job) -> None:
    forward = Forward(job)

    class Policy:
        def infer(self, observation: dict[str, Any]) -> dict[str, Any]:
            return {"actions": forward(from_map(observation))}

    host, port = job.address.split(":")
    run = uvloop.run if job.settings.get("uvloop") else asyncio.run
    run(WebsocketPolicyServer(Policy(), host, int(port)).run())


@contextlib.contextmanager
def connect(job: Job) -> Generator[Act]:
    policy = WebsocketClientPolicy(f"ws://{job.address}", api_key=TOKEN)
    with contextlib.closing(policy._ws):  # It has no `close` of its own.
        yield lambda observation: policy.infer(as_map(observation))["actions"]
