"""RLMesh's served model and its client, which is blocking and takes no Unix socket.

A served model takes one env's observation a request, so lanes go as one env with a wide space.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Generator
from types import SimpleNamespace
from typing import Any

import numpy as np
import rlmesh
from rlmesh.numpy import Model, RemoteModel
from rlmesh.spaces import Box, Dict

from ..forward import STATE, Forward, session
from . import Act, Job

os.environ["RLMESH_VALIDATION_POLICY"] = "off"
_CONTRACT_LOCK = threading.Lock()


def serve(job: Job) -> None:
    forward = Forward(job)
    Model(lambda observation: forward(observation)).serve(job.address)


@contextlib.contextmanager
def connect(job: Job) -> Generator[Act]:
    with _CONTRACT_LOCK:
        contract = _contract(job.load.model.given, job.load.lanes)
    # A session wants a handle to an env, but only to learn its spaces and to reset it.
    env = SimpleNamespace(env_contract=contract, _bridge=Model._bridge)
    env.reset = env.step = lambda **_: (None, {})
    with RemoteModel(job.address).session(env) as policy:
        policy.reset()
        yield policy.predict


@functools.cache
def _contract(path: str, lanes: int | None) -> Any:
    def box(port: Any) -> Box:
        shape = (*([lanes] if lanes else []), *port.shape[1:])
        return Box(-np.inf, np.inf, shape, "uint8" if "uint8" in port.type else "float32")

    model = session(path)
    boxes = {port.name: box(port) for port in model.get_inputs() if port.name not in STATE}

    class Env:
        observation_space = Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))
        action_space = box(model.get_outputs()[0])
        reset = step = close = lambda *_, **__: None

    return rlmesh.EnvServer(Env(), "127.0.0.1:0").env_contract
