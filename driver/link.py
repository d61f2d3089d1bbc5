"""One gRPC connection, for asyncio or for threads. It carries bytes, and raises typed errors.

A stream has one message in flight, so replies need no matching and a caller that gives up just
drops its stream. Concurrent calls each take a stream from a pool.
"""

import abc
import asyncio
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
        self._idle: list[Any] = []
        self._busy: dict[Any, float] = {}
        """The deadline of each stream that is waiting for a reply."""
        self._watch_s = min(endpoint.timeout_s / 8, 1.0)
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

    def _cancel_overdue(self) -> float:
        """Returns how long until it should be called again. A timer for each call costs more."""
        now, busy = time.monotonic(), self._busy.copy()
        for stream, deadline in busy.items():
            if deadline <= now:
                stream.cancel()
        return min([self._watch_s, *(due - now for due in busy.values() if due > now)])

    def _cancel_all(self) -> None:
        for stream in (*self._idle, *self._busy.copy()):
            stream.cancel()

    def _cut_off(self, stream: Any) -> MotorpoolError:
        overdue = time.monotonic() >= self._busy[stream]
        return self._late() if overdue else self._gone("the connection was closed")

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


class _AsyncLink(Link):
    _BRISK_S = 0.0003

    def __init__(self, address: str, endpoint: Endpoint) -> None:
        super().__init__(address, endpoint, grpc.aio)
        self._replied_at = 0.0
        self._watcher = asyncio.create_task(self._watch())

    async def exchange(self, message: bytes, timeout_s: float) -> bytes:
        if (now := time.monotonic()) - self._replied_at < self._BRISK_S:
            # Callers this quick hold nothing up, so let all that are ready make their requests
            # first. Alternating with gRPC and the kernel, Python runs on cold caches.
            await asyncio.sleep(0)
        stream = self._idle.pop() if self._idle else self._open_stream()
        self._busy[stream], reply = now + timeout_s, None
        try:
            try:  # noqa: SIM105
                await stream.write(message)
            except asyncio.InvalidStateError:
                pass  # The stream has ended, and reading says why.
            reply = await stream.read()
        except grpc.RpcError as error:
            raise self._typed(error) from None
        except asyncio.CancelledError:
            # A stream that we have cancelled raises this too.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise self._cut_off(stream) from None
        finally:
            del self._busy[stream]
            if not isinstance(reply, bytes):
                stream.cancel()
        if not isinstance(reply, bytes):
            raise self._gone()
        self._idle.append(stream)
        self._replied_at = time.monotonic()
        return reply

    async def call(self, method: str, message: bytes, timeout_s: float) -> bytes:
        stub = self._channel.unary_unary(f"/motorpool.v1.{method}")
        try:
            return await stub(message, timeout=timeout_s, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._typed(error) from None

    async def close(self) -> None:
        self._watcher.cancel()
        self._cancel_all()
        await self._channel.close()

    def _open_stream(self) -> Any:
        return self._channel.stream_stream(_STREAM)(metadata=self._metadata)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._cancel_overdue())


class _BlockingStream:
    def __init__(self, stub: Any, metadata: Any) -> None:
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.call = stub(iter(self.outbox.get, None), metadata=metadata)

    def cancel(self) -> None:
        self.call.cancel()
        self.outbox.put(None)


class _BlockingLink(Link):
    def __init__(self, address: str, endpoint: Endpoint) -> None:
        super().__init__(address, endpoint, grpc)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="motorpool-deadlines", daemon=True).start()

    async def exchange(self, message: bytes, timeout_s: float) -> bytes:
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = _BlockingStream(self._channel.stream_stream(_STREAM), self._metadata)
        self._busy[stream], reply = time.monotonic() + timeout_s, None
        try:
            stream.outbox.put(message)
            reply = next(stream.call, None)
        except grpc.RpcError as error:
            overdue = time.monotonic() >= self._busy[stream]
            raise self._late() if overdue else self._typed(error) from None
        finally:
            del self._busy[stream]
            if reply is None:
                stream.cancel()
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
        self._cancel_all()
        self._channel.close()

    def _watch(self) -> None:
        while not self._closed.wait(self._cancel_overdue()):
            pass
