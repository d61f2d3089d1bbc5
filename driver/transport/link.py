"""One connection to a server, for asyncio or threads. It carries bytes, and raises typed errors.

Each predict in flight has a stream to itself, from a pool. A caller that gives up drops its stream.
"""

import abc
import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeAlias

import grpc

from ...core.errors import (
    DeadlineExceededError,
    MotorpoolError,
    TooLargeError,
    UnauthenticatedError,
    UnreachableError,
)
from ...core.host.waiting import OnLoop, Waiter
from ...core.wire import codec
from ...core.wire.shared import MIN_REQUEST_BYTES, SharedMemory
from ...protos import policy_pb2 as pb
from . import streams
from .endpoint import Endpoint
from .streams import Stream

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # Or all connections of a process share one socket.
    ("grpc.enable_retries", 0),  # They cost a copy of every message, and we resend ourselves.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 20_000),  # So that a connection to a vanished host is replaced.
)
_MAX_LOCAL_STREAMS = 64
"""Each takes a file descriptor. Predicts beyond these go over gRPC."""

Encode: TypeAlias = Callable[[SharedMemory | None], bytes]


class Link(abc.ABC):
    _grpc: Any
    _grpc_stream: type[streams.AsyncGrpcStream | streams.BlockingGrpcStream]
    _local_stream: type[streams.AsyncLocalStream | streams.BlockingLocalStream]

    def __init__(self, address: str, endpoint: Endpoint) -> None:
        self.address = address
        self._endpoint = endpoint
        self._metadata = (("authorization", f"Bearer {endpoint.token}"),) if endpoint.token else ()
        if endpoint.tls:
            credentials = grpc.ssl_channel_credentials(endpoint.root_certificates)
            self._channel = self._grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._local: tuple[str, bytes] | None = None
        self._local_max_bytes = -1
        self._idle_local: list[Stream] = []
        self._idle_shared: list[Stream] = []
        self._idle_grpc: list[Stream] = []
        self._busy: dict[Stream, float] = {}
        """The deadline of each stream that is waiting for a reply."""
        self._closed = False

    def consider(self, offer: pb.LocalSocket) -> None:
        """Takes up a server's local socket, unless that would bypass TLS or a forwarded port."""
        direct = self.address.endswith(f":{offer.port}") and not self._endpoint.tls
        if offer.name and direct and self._endpoint.transport == "auto":
            self._drop_local()
            self._local, self._local_max_bytes = (offer.name, offer.key), offer.max_message_bytes

    async def exchange(self, encode: Encode, num_bytes: int, timeout_s: float) -> bytes:
        """The reply to one message on a predict stream. `num_bytes` is the size of its arrays."""
        deadline = time.monotonic() + timeout_s
        sharing = self._local is not None and MIN_REQUEST_BYTES <= num_bytes < self._local_max_bytes
        message = None if sharing else encode(None)
        stream, pool = self._take_stream(None if message is None else len(message))
        self._busy[stream], reply, failure = deadline, None, None
        try:
            if message is None and isinstance(stream, streams.LocalStream):
                reply = await stream.exchange_shared(encode)
            else:
                reply = await stream.exchange(message or encode(None))
        except (grpc.RpcError, OSError) as error:
            failure = error
        finally:
            del self._busy[stream]
            if reply is None:
                stream.cancel()
        if reply is not None:
            pool.append(stream)
            return reply
        if (remaining_s := deadline - time.monotonic()) <= 0:
            raise self._late()
        if pool is not self._idle_grpc and not self._closed:
            # The server is on another machine, or has gone. Sending a step twice is safe.
            self._drop_local()
            return await self.exchange(encode, num_bytes, remaining_s)
        raise self._typed(failure) if isinstance(failure, grpc.RpcError) else self._gone()

    async def call(self, method: str, message: bytes, timeout_s: float) -> bytes:
        """A unary call. `method` is such as "PolicyService/Resolve"."""
        stub = self._channel.unary_unary(f"/motorpool.v1.{method}")
        try:
            return await self._result(stub(message, timeout=timeout_s, metadata=self._metadata))
        except grpc.RpcError as error:
            raise self._typed(error) from None

    async def replies(self, method: str, message: bytes, timeout_s: float) -> AsyncGenerator[bytes]:
        """Each reply to one message. Closing this cancels the call."""
        stub = self._channel.unary_stream(f"/motorpool.v1.{method}")
        call = stub(message, timeout=timeout_s, metadata=self._metadata)
        try:
            while isinstance(reply := await self._read(call), bytes):
                yield reply
        except grpc.RpcError as error:
            raise self._typed(error) from None
        finally:
            call.cancel()

    async def close(self) -> None:
        self._closed = True
        self._stop_watching()
        self._drop_local()
        for stream in (*self._idle_grpc, *self._busy.copy()):
            stream.cancel()
        await self._result(self._channel.close())

    @abc.abstractmethod
    async def _result(self, returned: Any) -> Any:
        """The value of a gRPC method: awaited, if it is grpc.aio's."""

    @abc.abstractmethod
    async def _read(self, call: Any) -> object:
        """A call's next reply or, at its end, anything else."""

    @abc.abstractmethod
    def _stop_watching(self) -> None: ...

    def _take_stream(self, num_bytes: int | None) -> tuple[Stream, list[Stream]]:
        """For a message of this size or, with None, for one with its arrays in shared memory."""
        local = self._local if (num_bytes or 0) <= self._local_max_bytes else None
        pool = self._idle_shared if num_bytes is None else self._idle_local
        if local is None or not (pool or len(self._busy) < _MAX_LOCAL_STREAMS):
            pool, local = self._idle_grpc, None
        try:
            return pool.pop(), pool
        except IndexError:
            if local is not None:
                return self._local_stream(*local), pool
        stub = self._channel.stream_stream("/motorpool.v1.PolicyService/PredictStream")
        return self._grpc_stream(stub, self._metadata), pool

    def _drop_local(self) -> None:
        stale, self._local = self._idle_local + self._idle_shared, None
        self._idle_local, self._idle_shared = [], []
        for stream in stale:
            stream.cancel()

    def _cancel_overdue(self) -> float:
        """Returns how long until it should be called again. A timer for each call costs more."""
        now, busy = time.monotonic(), self._busy.copy()
        for stream, deadline in busy.items():
            if deadline <= now:
                stream.cancel()
        return min(
            self._endpoint.timeout_s / 8, 1.0, *(due - now for due in busy.values() if due > now)
        )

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
                why = str(error.details()).rpartition(f"{self.address}: ")[2]
                hung_up = "Socket closed" in why and not self._endpoint.tls
                return self._gone(why + "; if it uses TLS, so must the client" * hung_up)

    def _late(self) -> MotorpoolError:
        return DeadlineExceededError(f"{self.address} didn't answer within the timeout")

    def _gone(self, why: str = "the stream was closed") -> MotorpoolError:
        return UnreachableError(f"no motorpool server answers at {self.address} ({why})")


class _AsyncLink(Link):
    _grpc, _grpc_stream, _local_stream = grpc.aio, streams.AsyncGrpcStream, streams.AsyncLocalStream

    def __init__(self, address: str, endpoint: Endpoint) -> None:
        super().__init__(address, endpoint)
        self._watcher = asyncio.create_task(self._watch())

    async def _result(self, returned: Any) -> Any:
        return await returned

    async def _read(self, call: Any) -> object:
        return await call.read()

    def _stop_watching(self) -> None:
        self._watcher.cancel()

    async def _watch(self) -> None:
        while True:  # noqa: ASYNC110
            await asyncio.sleep(self._cancel_overdue())


class _BlockingLink(Link):
    _grpc, _grpc_stream, _local_stream = (
        grpc,
        streams.BlockingGrpcStream,
        streams.BlockingLocalStream,
    )

    def __init__(self, address: str, endpoint: Endpoint) -> None:
        super().__init__(address, endpoint)
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="motorpool-deadlines", daemon=True).start()

    async def _result(self, returned: Any) -> Any:
        return returned

    async def _read(self, call: Any) -> object:
        return next(call, None)

    def _stop_watching(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(self._cancel_overdue()):
            pass


def open_link(address: str, endpoint: Endpoint, waiter: Waiter) -> Link:
    return (_AsyncLink if isinstance(waiter, OnLoop) else _BlockingLink)(address, endpoint)
