"""The Triton server in PyTriton's wheel, with the model in its Python backend.

The wheel has no ONNX Runtime backend, and PyTriton's own `bind` adds a hop to another process.
The clients are the wheel's generated stubs, on one stream each, and reuse their request.

The setting `delay_us` turns dynamic batching on, and `instances` is the model's processes.
With `shards`, lanes are split between that many copies of the model, each with its own state.
"""

import contextlib
import os
import pickle
import queue
import shutil
import sys
import sysconfig
from collections.abc import AsyncGenerator, Generator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ..forward import STATE, session
from . import CHANNEL_OPTIONS, Act, AsyncAct, Job

_PACKAGES = Path(sysconfig.get_path("purelib"))
_SERVER = _PACKAGES / "pytriton" / "tritonserver"


def serve(job: Job) -> None:
    repository = Path(job.scratch, "models")
    for shard in range(job.settings.get("shards", 1)):
        _write_model(job, repository / str(shard))
    backends = shutil.copytree(_SERVER / "backends", Path(job.scratch, "backends"))
    stubs = _SERVER / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    host, port = job.address.split(":")
    options = {
        "model-repository": repository,
        "backend-directory": backends,
        "backend-config": f"python,shm-default-byte-size={2**24}",
        "grpc-address": host,
        "grpc-port": port,
        # With the default of 8, a hundred streams sometimes crash it.
        "grpc-infer-allocation-pool-size": 4096,
        "allow-http": "false",
        "allow-metrics": "false",
        "exit-timeout-secs": 4,
    }
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{_PACKAGES}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
        "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",  # The backend finds its packages by it.
    }
    program = _SERVER / "bin" / "tritonserver"
    os.execve(program, [program, *(f"--{k}={v}" for k, v in options.items())], environment)


def _write_model(job: Job, folder: Path) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "job.pickle").write_bytes(pickle.dumps(job))
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "1" / "model.py")
    model = session(job.load.model.given)
    (observation,) = (port for port in model.get_inputs() if port.name not in STATE)
    config = f"""
        backend: "python"
        max_batch_size: 4096
        input {{ name: "obs" data_type: TYPE_FP32 dims: {observation.shape[1:]} }}
        output {{ name: "actions" data_type: TYPE_FP32 dims: {model.get_outputs()[0].shape[1:]} }}
        instance_group {{ kind: KIND_CPU count: {job.settings.get("instances", 1)} }}
    """
    if (delay_us := job.settings.get("delay_us")) is not None:
        config += f"dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}"
    (folder / "config.pbtxt").write_text(config)


class _Request:
    def __init__(self, shard: int = 0) -> None:
        self._message = service_pb2.ModelInferRequest(model_name=str(shard))

    def holding(self, observation: np.ndarray) -> Any:
        if self._message.inputs:
            self._message.raw_input_contents[0] = observation.tobytes()
        else:
            self._message.inputs.add(
                name="obs", datatype="FP32", shape=np.atleast_2d(observation).shape
            )
            self._message.raw_input_contents.append(observation.tobytes())
        return self._message


def _actions(reply: Any) -> np.ndarray:
    if reply.error_message:
        raise RuntimeError(reply.error_message)
    return np.frombuffer(reply.infer_response.raw_output_contents[0], np.float32)


@contextlib.contextmanager
def connect(job: Job) -> Generator[Act]:
    request, requests = _Request(), queue.SimpleQueue()
    with grpc.insecure_channel(job.address, CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        replies = stub.ModelStreamInfer(iter(requests.get, None))

        def act(observation: np.ndarray) -> np.ndarray:
            requests.put(request.holding(observation))
            return _actions(next(replies))

        yield act
        requests.put(None)
        replies.code()


@contextlib.asynccontextmanager
async def connect_async(job: Job) -> AsyncGenerator[AsyncAct]:
    requests = [_Request(shard) for shard in range(job.settings.get("shards", 1))]
    async with grpc.aio.insecure_channel(job.address, CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        calls = [stub.ModelStreamInfer() for _ in requests]

        async def act(observation: np.ndarray) -> np.ndarray:
            await calls[0].write(requests[0].holding(observation))
            return _actions(await calls[0].read())

        async def act_in_shards(observations: np.ndarray) -> np.ndarray:
            shares = np.array_split(observations, len(calls))
            for call, request, share in zip(calls, requests, shares, strict=True):
                await call.write(request.holding(share))
            actions = [_actions(await call.read()) for call in calls]
            return np.concatenate(actions).reshape(len(observations), -1)

        yield act if job.load.lanes is None else act_in_shards
        for call in calls:
            await call.done_writing()
            await call.code()
