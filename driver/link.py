"""One gRPC connection, for asyncio or for threads. It carries bytes, and raises typed errors.

A stream has one message in flight, so replies need no matching and a caller that gives up just
drops its stream. Concurrent calls each take a stream from a pool.
"""

import abc
import asyncio
import contextlib
import queue
import threading
import time
from typing import Any

import grpc

from ..core import codec
from ..core.errors import (
    DeadlineExceededError,
    MotorpoolError,
    TooLargeError,
    UnauthenticatedError,
    UnreachableError,
)
from ..protos import policy_pb2 as pb
from .endpoint import Endpoint
from .scheduling import OnLoop, Scheduler

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # Or all connections of a process share one socket.
    ("grpc.enable_retries", 0),  # They cost a copy of every message, and we resend ourselves.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 20_000),  # So that a connection to a vanished host is replaced.
)
_STREAM = "/motorpool.v1.PolicyService/PredictStream"


class Link(abc.ABC):
    def __init__(self, address: str, endpoint: Endpoint, module: Any) -> None:
        self.address = address
        self._metadata = (("authorization", f"Bearer {endpoint.token}"),) if endpoint.token else ()
        if endpoint.tls:
            credentials = grpc.ssl_channel_credentials(endpoint.root_certificates)
            self._channel = module.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = module.insecure_channel(address, CHANNEL_OPTIONS)

    @abc.abstractmethod
    async def exchange(self, message: bytes, timeout_s: float) -> bytes:
        """The reply to one message on a predict stream."""

    @abc.abstractmethod
    async def call(self, method: str, message: bytes, timeout_s: float) -> bytes:
        """A unary call. `method` is such as "PolicyService/Resolve"."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    def _typed(self, error: Any) -> MotorpoolError:
        for key, value in error.trailing_metadata() or ():
            if key == codec.ERROR_METADATA_KEY:
                return codec.decode_error(pb.Error.FromString(value))
        match error.code():
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return self._late()
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return TooLargeError(f"over the server's max-message-bytes: {error.details()}")
            case grpc.StatusCode.UNAUTHENTICATED:
                return UnauthenticatedError(error.details())
            case _:
                return self._gone(error.details())

    def _late(self) -> MotorpoolError:
        return DeadlineExceededError(f"{self.address} didn't answer within the timeout")

    def _gone(self, why: str = "it closed the stream") -> MotorpoolError:
        return UnreachableError(f"no motorpool server answers at {self.address} ({why})")


def open_link(address: str, endpoint: Endpoint, scheduler: Scheduler) -> Link:
    return (_AsyncLink if isinstance(scheduler, OnLoop) else _BlockingLink)(address, endpoint)


class _AsyncStream:
    """A read is always posted, so a reply is taken in even while the event loop steps an env."""

    def __init__(self, call: Any) -> None:
        self.call = call
        self.reply: asyncio.Future[bytes | grpc.RpcError | None] | None = None
        self.expired = False
        self.reader = asyncio.create_task(self._read())

    def expire(self) -> None:
        self.expired = True
        self.call.cancel()

    async def _read(self) -> None:
        ending = None
        try:
            async for message in self.call:
                if self.reply is not None and not self.reply.done():
                    self.reply.set_result(message)
        except grpc.RpcError as error:
            ending = error
        finally:
            if self.reply is not None and not self.reply.done():
                self.reply.set_result(ending)


class _AsyncLink(Link):
    def __init__(self, address: str, endpoint: Endpoint) -> None:
        super().__init__(address, endpoint, grpc.aio)
        self._idle: list[_AsyncStream] = []

    async def exchange(self, message: bytes, timeout_s: float) -> bytes:
        loop, stream, reply = asyncio.get_running_loop(), self._take_stream(), None
        stream.reply = loop.create_future()
        timer = loop.call_later(timeout_s, stream.expire)
        try:
            try:  # noqa: SIM105
                await stream.call.write(message)
            except (grpc.RpcError, asyncio.InvalidStateError):
                pass  # The stream has ended, and the reader says why.
            reply = await stream.reply
        except asyncio.CancelledError:
            # A write on a stream that has been cancelled raises this too.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
        finally:
            timer.cancel()
            if isinstance(reply, bytes):
                self._idle.append(stream)
            else:
                stream.call.cancel()
        if isinstance(reply, bytes):
            return reply
        raise self._late() if stream.expired else self._typed(reply) if reply else self._gone()

    async def call(self, method: str, message: bytes, timeout_s: float) -> bytes:
        stub = self._channel.unary_unary(f"/motorpool.v1.{method}")
        try:
            return await stub(message, timeout=timeout_s, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._typed(error) from None

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for stream in idle:
            stream.call.cancel()
        await asyncio.gather(*(stream.reader for stream in idle), return_exceptions=True)
        await self._channel.close()

    def _take_stream(self) -> _AsyncStream:
        while self._idle:
            if not (stream := self._idle.pop()).reader.done():
                return stream
        return _AsyncStream(self._channel.stream_stream(_STREAM)(metadata=self._metadata))


class _BlockingStream:
    def __init__(self, stub: Any, metadata: Any) -> None:
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.call = stub(iter(self.outbox.get, None), metadata=metadata)
        self.deadline = 0.0

    def close(self) -> None:
        self.call.cancel()
        self.outbox.put(None)


class _BlockingLink(Link):
    _WATCH_S = 0.05

    def __init__(self, address: str, endpoint: Endpoint) -> None:
        super().__init__(address, endpoint, grpc)
        self._idle: list[_BlockingStream] = []
        self._busy: set[_BlockingStream] = set()
        self._closed = threading.Event()
        # Reading from a blocking stream takes no timeout.
        threading.Thread(target=self._watch, name="motorpool-deadlines", daemon=True).start()

    async def exchange(self, message: bytes, timeout_s: float) -> bytes:
        stream, reply = self._take_stream(), None
        stream.deadline = time.monotonic() + timeout_s
        self._busy.add(stream)
        try:
            stream.outbox.put(message)
            reply = next(stream.call, None)
        except grpc.RpcError as error:
            raise (
                self._late() if time.monotonic() >= stream.deadline else self._typed(error)
            ) from None
        finally:
            self._busy.discard(stream)
            if reply is None:
                stream.close()
        if reply is None:
            raise self._gone()
        self._idle.append(stream)
        return reply

    async def call(self, method: str, message: bytes, timeout_s: float) -> bytes:
        stub = self._channel.unary_unary(f"/motorpool.v1.{method}")
        try:
            return stub(message, timeout=timeout_s, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._typed(error) from None

    async def close(self) -> None:
        self._closed.set()
        for stream in (*self._idle, *self._busy.copy()):
            stream.close()
        self._channel.close()

    def _take_stream(self) -> _BlockingStream:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return _BlockingStream(self._channel.stream_stream(_STREAM), self._metadata)

    def _watch(self) -> None:
        while not self._closed.wait(self._WATCH_S):
            for stream in self._busy.copy():
                if time.monotonic() >= stream.deadline:
                    stream.call.cancel()
