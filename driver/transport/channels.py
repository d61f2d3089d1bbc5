"""HTTP/2 connections to a server: on the event loop, or blocking in the caller's own thread."""

import abc
import asyncio
import contextlib
import os
import socket
import ssl
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from ...core.errors import MotorpoolError
from ...core.wire import http2
from ...core.wire.shared import SharedMemory
from ...core.wire.sockets import connect_unix, keep_alive
from .calls import Call, gone, late

_READ_BYTES = 2**17


@dataclass(frozen=True, eq=False)
class Target:
    address: str
    """HOST:PORT."""
    token: str | None
    tls: ssl.SSLContext | None = None
    unix_name: str | None = None
    """The server's abstract socket, to dial in place of the address."""
    shares_memory: bool = False

    def host_and_port(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        return host.strip("[]"), int(port)


class Channel(http2.Connection, abc.ABC):
    def __init__(self, target: Target) -> None:
        super().__init__(is_client=True)
        self.target = target
        self.memory: SharedMemory | None = None
        self.num_calls = 0
        self.retired = False
        """It takes no new messages, and is closed with its last call."""

    @abc.abstractmethod
    def has_room(self) -> bool:
        """For another call."""

    @abc.abstractmethod
    def dial(self, call: Call) -> None:
        """Connects, unless it has. A failure ends its calls."""

    @abc.abstractmethod
    def wait(self, call: Call) -> Awaitable[None]:
        """Sends what has been written, and waits for news of the call, or ends it as late."""

    @abc.abstractmethod
    def cancel(self, call: Call) -> None:
        """Ends a call that may be at any stage."""

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Ends all its calls, from any thread that may use the link."""

    def disown(self) -> None:
        """In a forked child: lets go of it without a word to the server."""

    def connection_lost(self, exc: Exception | None) -> None:
        why = "the connection was closed" if exc is None else _explained(exc)
        if self.transport is not None and not self.greeted and not self.target.tls:
            why = "it didn't speak gRPC; if it uses TLS, so must the client"
        self._end_calls(gone(self.target.address, why))
        self.memory = None
        super().connection_lost(exc)

    def _end_calls(self, error: MotorpoolError) -> None:
        for call in self.streams.values():
            if isinstance(call, Call):
                call.stop(error)

    def _take_memory(self, peer: socket.socket) -> None:
        data, descriptors, _, _ = socket.recv_fds(peer, _READ_BYTES, 1)
        if not descriptors:
            raise ConnectionResetError
        try:
            self.memory = SharedMemory(descriptors[0], writable=True)
        finally:
            os.close(descriptors[0])
        self.data_received(data)


class AsyncChannel(Channel):
    _MAX_CALLS = 100
    """What HTTP/2 advises every server and proxy to allow."""
    _FEW_CALLS = 2

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._loop = asyncio.get_running_loop()
        self._dialling: asyncio.Task[None] | None = None
        self._flush_is_due = False

    def has_room(self) -> bool:
        most = 1 if self.target.shares_memory else min(self._MAX_CALLS, self.peer_max_streams)
        return self.num_calls < most and self.can_open()

    def dial(self, call: Call) -> None:
        self._dialling = self._dialling or self._loop.create_task(self._dial(call))

    def wait(self, call: Call) -> Awaitable[None]:
        waiter = call.waiter = self._loop.create_future()
        # A timer for each message would cost a fifth of it, so a call's timer is seldom set anew.
        if call.timer is None or call.deadline < call.timer_at:
            self._watch(call)
        if self.num_calls <= self._FEW_CALLS:
            self.flush()
        elif not self._flush_is_due:  # Many callers are ready at once, and can share a write.
            self._flush_is_due = True
            self._loop.call_soon(self._flush_all)
        return waiter

    def cancel(self, call: Call) -> None:
        if call.timer is not None:
            call.timer.cancel()
        if self.target.shares_memory:  # The server may still be reading it.
            self.retired = True
        if call.id in self.streams:
            call.reset()
            self.flush()

    def hang_up(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()
        self.close()

    def _flush_all(self) -> None:
        self._flush_is_due = False
        self.flush()

    def _watch(self, call: Call) -> None:
        if call.timer is not None:
            call.timer.cancel()
        delay_s = max(call.deadline - time.monotonic(), 0.001)
        call.timer, call.timer_at = self._loop.call_later(delay_s, self._check, call), call.deadline

    def _check(self, call: Call) -> None:
        call.timer = None
        if call.waiter is not None and time.monotonic() < call.deadline:
            self._watch(call)
        elif call.waiter is not None:
            self.retired = True  # It may have gone silent for good.
            call.stop(late(self.target.address))

    async def _dial(self, call: Call) -> None:
        target, loop = self.target, self._loop
        try:
            if target.unix_name is None:
                await loop.create_connection(lambda: self, *target.host_and_port(), ssl=target.tls)
                keep_alive(self.transport.get_extra_info("socket"))
                return
            with connect_unix(target.unix_name) as peer:
                if target.shares_memory:
                    await _readable(peer)
                    self._take_memory(peer)
                    call.wake()
                await loop.create_unix_connection(lambda: self, sock=peer.dup())
        except (OSError, UnicodeError, OverflowError) as error:
            self.connection_lost(error)


class BlockingChannel(Channel):
    """It has one call at a time, so no two threads share a socket. It is its own transport."""

    _TICK_S = 1.0
    """The socket's timeout, unless the deadline is nearer. Setting it is a system call."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._socket: socket.socket | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._deadline = 0.0

    def has_room(self) -> bool:
        if self.num_calls or self.closed:
            return False
        if self._socket is not None:  # Nothing has read it since its last call.
            self._deadline = time.monotonic() + self._TICK_S
            try:
                while not self.closed:
                    self._socket.settimeout(0)  # Anew, since answering a PING sets it.
                    self._read(self._socket)
            except (BlockingIOError, ssl.SSLWantReadError):
                pass
            except OSError as error:
                self.connection_lost(error)
        return self.can_open()

    def dial(self, call: Call) -> None:
        if self._socket is not None:
            return
        target, self._deadline = self.target, call.deadline
        timeout_s = max(call.deadline - time.monotonic(), 0.001)
        try:
            if target.unix_name is not None:
                self._socket = connect_unix(target.unix_name)
                self._socket.settimeout(timeout_s)
            else:
                host, port = target.host_and_port()
                self._socket = socket.create_connection((host, port), timeout_s)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(self._socket)
                if target.tls is not None:
                    self._socket = target.tls.wrap_socket(self._socket, server_hostname=host)
            if target.shares_memory:
                self._take_memory(self._socket)
            self.connection_made(_SocketTransport(self))
        except (OSError, UnicodeError, OverflowError) as error:
            self._fail(error)

    async def wait(self, call: Call) -> None:
        self._deadline = call.deadline
        try:
            self.flush()
            while not (call.replies or call.ended):
                try:  # noqa: SIM105
                    self._read(self._timed())
                except _Tick:
                    pass
        except OSError as error:
            self._fail(error)

    def cancel(self, call: Call) -> None:
        """An interrupt can leave half an HTTP/2 frame sent, so only a finished call spares it."""
        self.retired = self.retired or not call.ended or call.id in self.streams

    def hang_up(self) -> None:
        if not self.num_calls:
            self.connection_lost(None)
        elif self._socket is not None:  # Its own thread may be reading it, and will close it.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def disown(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._socket is not None:
            self._socket.close()

    def write(self, data: bytes | memoryview) -> None:
        while data:
            try:
                sent = self._timed().send(data)
            except TimeoutError:
                self._timed()
                continue
            data = memoryview(data)[sent:] if sent < len(data) else b""

    def _read(self, peer: socket.socket) -> None:
        try:
            size = peer.recv_into(self._buffer)
        except TimeoutError as error:
            if error.errno:  # The kernel has given the connection up.
                raise
            raise _Tick from None
        except (ConnectionError, ssl.SSLEOFError):
            size = 0
        if size:
            self.data_received(self._buffer[:size])
        else:
            self.connection_lost(None)

    def _timed(self) -> socket.socket:
        """The socket, set to wait for no longer than is left. Raises TimeoutError."""
        assert self._socket is not None
        if (left_s := min(self._deadline - time.monotonic(), self._TICK_S)) <= 0:
            raise TimeoutError
        if left_s != self._socket.gettimeout():
            self._socket.settimeout(left_s)
        return self._socket

    def _fail(self, error: Exception) -> None:
        if isinstance(error, TimeoutError) and not error.errno:
            self._end_calls(late(self.target.address))
        self.connection_lost(error)


class _Tick(Exception):  # noqa: N818
    """The socket's timeout has passed, but perhaps not the deadline."""


class _SocketTransport:
    def __init__(self, channel: BlockingChannel) -> None:
        self.write = channel.write

    def close(self) -> None:
        """The channel closes its socket when it is told that the connection is lost."""

    abort = close


async def _readable(peer: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(peer, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(peer)


def _explained(error: Any) -> str:
    if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
        return "it doesn't speak TLS"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
