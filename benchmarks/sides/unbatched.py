"""One `run` call for each request, on raw bytes over grpc.aio, with no checks and no episodes."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import grpc
import numpy as np
import uvloop

from ..forward import Forward
from . import CHANNEL_OPTIONS, AsyncAct, Job, Observation, as_map

_DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}


def serve(job: Job) -> None:
    uvloop.run(_serve(job))


async def _serve(job: Job) -> None:
    forward = Forward(job)
    row_type = np.dtype([(p.name, _DTYPES[p.type], tuple(p.shape[1:])) for p in forward.inputs])

    async def stream(_: object, context: Any) -> None:
        while (row := await context.read()) is not grpc.aio.EOF:
            batch = np.frombuffer(row, row_type)
            await context.write(forward({name: batch[name] for name in row_type.names}).tobytes())

    server = grpc.aio.server()
    handlers = {"Act": grpc.stream_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
    server.add_insecure_port(job.address)
    await server.start()
    await server.wait_for_termination()


@contextlib.asynccontextmanager
async def connect_async(job: Job) -> AsyncGenerator[AsyncAct]:
    async with grpc.aio.insecure_channel(job.address, CHANNEL_OPTIONS) as channel:
        call = channel.stream_stream("/bare/Act")()

        async def act(observation: Observation) -> np.ndarray:
            await call.write(b"".join(as_map(observation).values()))
            return np.frombuffer(await call.read(), np.float32)

        yield act
        await call.done_writing()
        await call.code()
