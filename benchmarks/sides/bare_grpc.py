"""The ceiling for grpc.aio: a batching loop on raw bytes, with no checks and no episodes."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import grpc
import numpy as np
import uvloop

from ..forward import Forward
from . import AsyncAct, Job, Observation, as_map

_DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}
CHANNEL_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
)


def serve(job: Job) -> None:
    uvloop.run(_serve(job))


async def _serve(job: Job) -> None:
    forward, loop, waiting = Forward(job), asyncio.get_running_loop(), []
    alone = job.settings.get("alone")  # A run for each request, with no batching.
    row_type = np.dtype([(p.name, _DTYPES[p.type], tuple(p.shape[1:])) for p in forward.inputs])

    def run_batch() -> None:
        rows, futures = zip(*waiting, strict=True)
        waiting.clear()
        batch = np.frombuffer(b"".join(rows), row_type)
        actions = forward({name: batch[name] for name in row_type.names})
        for future, action in zip(futures, actions, strict=True):
            if not future.cancelled():
                future.set_result(action.tobytes())

    async def stream(_: object, context: Any) -> None:
        while (row := await context.read()) is not grpc.aio.EOF:
            waiting.append((row, future := loop.create_future()))
            if alone:
                run_batch()
            elif len(waiting) == 1:
                loop.call_soon(run_batch)
            await context.write(await future)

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
