"""A client of motorpool's server made from grpcio and the generated stubs, as Triton's is.

It has one channel and one stream, and reuses its request. It is one robot, with one observation.
"""

import contextlib
from collections.abc import AsyncGenerator

import grpc
import numpy as np
import uuid6

from motorpool.protos import policy_pb2 as pb
from motorpool.protos.policy_pb2_grpc import PolicyServiceStub

from . import CHANNEL_OPTIONS, TOKEN, AsyncAct, Job

_METADATA = (("authorization", f"Bearer {TOKEN}"),)


@contextlib.asynccontextmanager
async def connect_async(job: Job) -> AsyncGenerator[AsyncAct]:
    async with grpc.aio.insecure_channel(job.address, CHANNEL_OPTIONS) as channel:
        stub = PolicyServiceStub(channel)
        route = await stub.Resolve(pb.ResolveRequest(), metadata=_METADATA)
        (spec,) = route.spec.observations.tensors
        message, step = pb.PredictStreamRequest(), 0
        request = message.requests.add(route_id=route.route_id, episode_ids=uuid6.uuid7().bytes)
        tensor = request.observations.add(dtype=pb.DATA_TYPE_FLOAT32, shape=[1, *spec.shape])
        call = stub.PredictStream(metadata=_METADATA)

        async def act(observation: np.ndarray) -> np.ndarray:
            nonlocal step
            request.steps, tensor.data = step.to_bytes(8, "little"), observation.tobytes()
            step += 1
            await call.write(message)
            return _actions(await call.read())

        yield act
        await call.done_writing()
        await call.code()
        await stub.Release(pb.ReleaseRequest(route_id=route.route_id), metadata=_METADATA)


def _actions(reply: pb.PredictStreamResponse) -> np.ndarray:
    prediction = reply.results[0].prediction
    if prediction.faults or not prediction.actions:
        raise RuntimeError(reply)
    return np.frombuffer(prediction.actions[0].data, np.float32)
