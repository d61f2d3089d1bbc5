"""Predict streams: over gRPC or a local socket, for asyncio or for threads."""

import abc
import asyncio
import contextlib
import os
import queue
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from ...core.wire import shared
from ...core.wire.frames import LENGTH, FramedSocket
from ...core.wire.shared import SharedMemory


class Stream(abc.ABC):
    """It has one message in flight, so replies need no matching."""

    @abc.abstractmethod
    async def exchange(self, message: bytes) -> bytes | None:
        """The reply, or None if the stream has ended. It may raise its transport's errors."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Ends the stream, and any exchange that is waiting on it."""


class LocalStream(Stream):
    def __init__(self, name: str, key: bytes) -> None:
        self._name, self._key = name, key
        self._memory: SharedMemory | None = None

    async def exchange_shared(self, encode: Callable[[SharedMemory], bytes]) -> bytes | None:
        """As `exchange`, on a stream that is used for nothing else."""
        if self._memory is None:
            self._memory = await self._connect_shared()
        self._memory.rewind()
        return await self.exchange(encode(self._memory))

    @abc.abstractmethod
    async def _connect_shared(self) -> SharedMemory: ...

    def _ask_for_memory(self, peer: socket.socket) -> None:
        greeting = self._key + shared.WANTED
        peer.sendall(LENGTH.pack(len(greeting)) + greeting)


class AsyncGrpcStream(Stream):
    _BRISK_S = 0.0003

    def __init__(self, stub: Any, metadata: Any) -> None:
        self._call = stub(metadata=metadata)
        self._replied_at = 0.0

    async def exchange(self, message: bytes) -> bytes | None:
        if time.monotonic() - self._replied_at < self._BRISK_S:
            # Callers this quick hold nothing up, so let all that are ready make their requests
            # first. Alternating with gRPC and the kernel, Python runs on cold caches.
            await asyncio.sleep(0)
        try:
            try:  # noqa: SIM105
                await self._call.write(message)
            except asyncio.InvalidStateError:
                pass  # The stream has ended, and reading says why.
            reply = await self._call.read()
        except asyncio.CancelledError:
            # It is also how gRPC reports `cancel`.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            return None
        self._replied_at = time.monotonic()
        return reply if isinstance(reply, bytes) else None

    def cancel(self) -> None:
        self._call.cancel()


class BlockingGrpcStream(Stream):
    def __init__(self, stub: Any, metadata: Any) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call = stub(iter(self._outbox.get, None), metadata=metadata)

    async def exchange(self, message: bytes) -> bytes | None:
        self._outbox.put(message)
        return next(self._call, None)

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.put(None)


class AsyncLocalStream(LocalStream):
    _socket: FramedSocket | None = None
    _connecting: socket.socket | None = None

    async def exchange(self, message: bytes) -> bytes | None:
        if self._socket is None:
            self._socket = await _framed(_connect(self._name))
            await self._socket.exchange(self._key)
        return await self._socket.exchange(message)

    def cancel(self) -> None:
        if self._socket is not None:
            self._socket.close()
        elif self._connecting is not None:
            _shut_down(self._connecting)

    async def _connect_shared(self) -> SharedMemory:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with _connect(self._name) as self._connecting:
            self._ask_for_memory(peer := self._connecting)
            loop.add_reader(peer, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(peer)
            memory = _receive_memory(peer)
            self._socket = await _framed(peer.dup())
        return memory


class BlockingLocalStream(LocalStream):
    _socket: socket.socket | None = None

    async def exchange(self, message: bytes) -> bytes | None:
        if self._socket is None:
            self._socket = _connect(self._name)
            self._socket.setblocking(True)
            _exchange(self._socket, self._key)
        return _exchange(self._socket, message)

    def cancel(self) -> None:
        if self._socket is not None:
            _shut_down(self._socket)

    async def _connect_shared(self) -> SharedMemory:
        self._socket = _connect(self._name)
        self._socket.setblocking(True)
        self._ask_for_memory(self._socket)
        return _receive_memory(self._socket)

    def __del__(self) -> None:
        # Not in `cancel`, which can run while another thread reads this descriptor.
        if self._socket is not None:
            self._socket.close()


def _connect(name: str) -> socket.socket:
    """It never waits: a Unix socket connects at once, or fails."""
    if sys.platform != "linux":
        raise ConnectionRefusedError
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)  # Or what the system allows.
        peer.connect(f"\0{name}")
    except OSError:
        peer.close()
        raise
    return peer


async def _framed(peer: socket.socket) -> FramedSocket:
    loop = asyncio.get_running_loop()
    return (await loop.create_unix_connection(lambda: FramedSocket(max_bytes=2**32), sock=peer))[1]


def _shut_down(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def _receive_memory(peer: socket.socket) -> SharedMemory:
    _, descriptors, _, _ = socket.recv_fds(peer, LENGTH.size, 1)
    if not descriptors:
        raise ConnectionResetError
    try:
        return SharedMemory(descriptors[0], writable=True)
    finally:
        os.close(descriptors[0])


def _exchange(peer: socket.socket, message: bytes) -> bytes:
    head = LENGTH.pack(len(message))
    if (sent := peer.sendmsg((head, message))) < len(head):
        peer.sendall(head[sent:])
    if rest := memoryview(message)[max(sent - len(head), 0) :]:
        peer.sendall(rest)
    return _receive(peer, *LENGTH.unpack(_receive(peer, LENGTH.size)))


def _receive(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # More than once only if a signal interrupts it.
        if not (part := peer.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += part
    return data
