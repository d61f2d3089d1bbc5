"""Messages on a Unix socket, each after its length. The two ends take turns.

This carries the predict stream between a client and a server on one machine. In gRPC each message
crosses three threads at each end, which costs several times the rest of a small request.
"""

import asyncio
import struct
from typing import Any

LENGTH = struct.Struct("<I")


class FramedSocket(asyncio.Protocol):
    def __init__(self, *, max_bytes: int) -> None:
        """It hangs up on a longer message, or on one that is sent out of turn."""
        self.max_bytes = max_bytes
        self._transport: Any = None
        self._chunks: list[bytes | memoryview] = []
        self._size = 0
        self._expected: int | None = None
        self._waiter: asyncio.Future[bytes | None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def exchange(self, message: bytes | None) -> "asyncio.Future[bytes | None]":
        """Sends a message, if any, and gives the peer's next: None if the socket has closed."""
        self._waiter = asyncio.get_running_loop().create_future()
        if self._transport.is_closing() or self._transport.get_write_buffer_size():
            self.close()
            self._waiter.set_result(None)
        elif message is not None:
            self._transport.writelines((LENGTH.pack(len(message)), message))
        return self._waiter

    def data_received(self, data: bytes) -> None:
        self._chunks.append(data)
        self._size += len(data)
        if self._expected is None and self._size >= LENGTH.size:
            head = memoryview(b"".join(self._chunks))
            (self._expected,) = LENGTH.unpack_from(head)
            self._chunks = [head[LENGTH.size :]]
            self._size -= LENGTH.size
        if self._expected is None:
            return
        if (
            self._waiter is None
            or self._waiter.done()
            or not self._size <= self._expected <= self.max_bytes
        ):
            self.close()
        elif self._size == self._expected:
            self._waiter.set_result(b"".join(self._chunks))
            self._chunks, self._size, self._expected = [], 0, None

    def close(self) -> None:
        self._transport.abort()
