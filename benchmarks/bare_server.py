"""The ceiling for grpc.aio: a batching loop on raw bytes, with no checks and no episodes."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import uvloop

from .harness import bare_session


async def main(path: Path) -> None:
    session, loop = bare_session(path), asyncio.get_running_loop()
    name, waiting = session.get_inputs()[0].name, []

    def run_batch() -> None:
        rows, futures = zip(*waiting, strict=True)
        waiting.clear()
        batch = np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1)
        for future, action in zip(futures, session.run(None, {name: batch})[0], strict=True):
            if not future.cancelled():
                future.set_result(action.tobytes())

    async def stream(_: object, context: Any) -> None:
        while (row := await context.read()) is not grpc.aio.EOF:
            if not waiting:
                loop.call_soon(run_batch)
            waiting.append((row, future := loop.create_future()))
            await context.write(await future)

    server = grpc.aio.server()
    handlers = {"Act": grpc.stream_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the benchmark ends, however it ends.
    await server.stop(None)


if __name__ == "__main__":
    uvloop.run(main(Path(sys.argv[1])))
