"""The way to one server, for asyncio or threads. It carries bytes, and raises typed errors.

Each predict in flight has a stream to itself, from a pool. A caller that gives up drops its stream.
"""

import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeAlias

from ...core.errors import UnreachableError
from ...core.host import forking
from ...core.host.waiting import OnLoop, Waiter
from ...core.wire import framing
from ...core.wire.fields import Buffer
from ...core.wire.shared import MIN_REQUEST_BYTES, SharedMemory
from ...protos import policy_pb2 as pb
from .calls import Call, gone
from .channels import AsyncChannel, BlockingChannel, Channel, Target
from .endpoint import Endpoint

_MAX_SHARED = 64
"""Each shared memory takes file descriptors. Predicts beyond these carry their own arrays."""
_MAX_TRIES = 16
"""Of a call that is refused. A proxy refuses those beyond its count for each connection."""

Encode: TypeAlias = Callable[[SharedMemory | None], Sequence[Buffer]]


class _Pool:
    """The channels to one of a server's sockets, and the predict streams on them that are idle."""

    def __init__(self, target: Target, kind: type[Channel]) -> None:
        self.target, self._kind = target, kind
        self.channels: list[Channel] = []
        self.idle: list[tuple[Channel, Call]] = []
        self._lock = threading.Lock()
        self.closed = False
        forking.watch(self)

    def after_fork(self) -> None:
        """Two processes on one socket would read each other's replies, so the child dials anew."""
        for channel in self.channels:
            channel.disown()
        self.channels, self.idle, self._lock = [], [], threading.Lock()

    def open(self, method: str, deadline: float, *, timed: bool) -> tuple[Channel, Call]:
        """`end` must follow. If it is `timed`, the server is told of the deadline."""
        target, call = self.target, Call(self.target.address)
        headers = [
            (b":method", b"POST"),
            (b":scheme", b"https" if target.tls else b"http"),
            (b":path", f"/motorpool.v1.{method}".encode()),
            (b":authority", target.address.encode()),
            (b"te", b"trailers"),
            *[(b"grpc-timeout", framing.format_timeout(deadline - time.monotonic()))] * timed,
            framing.CONTENT_TYPE,
            *[(b"authorization", f"Bearer {target.token}".encode())] * bool(target.token),
        ]
        with self._lock:
            if self.closed:
                raise gone(target.address, "the connection has been closed")
            self.channels = [channel for channel in self.channels if not channel.closed]
            free = (c for c in reversed(self.channels) if not c.retired and c.has_room())
            if (channel := next(free, None)) is None:
                self.channels.append(channel := self._kind(target))
            channel.num_calls += 1
        call.deadline = deadline
        channel.open(call, headers)
        return channel, call

    def end(self, channel: Channel, call: Call) -> None:
        channel.cancel(call)
        with self._lock:
            channel.num_calls -= 1
            if not channel.num_calls and (channel.retired or self.closed or not channel.can_open()):
                channel.hang_up()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for channel in self.channels:
                channel.hang_up()
        with contextlib.suppress(IndexError):
            while True:
                self.end(*self.idle.pop())


class Link:
    def __init__(self, address: str, endpoint: Endpoint, waiter: Waiter) -> None:
        self.address, self._endpoint = address, endpoint
        self._kind = AsyncChannel if isinstance(waiter, OnLoop) else BlockingChannel
        self._tcp = _Pool(Target(address, endpoint.token, endpoint.tls_context()), self._kind)
        self._plain, self._shared = self._tcp, None
        """For predicts: without shared memory, and with it."""
        self._offer = pb.UnixSocket()

    def consider(self, offer: pb.UnixSocket) -> None:
        """Takes up a server's Unix sockets, unless that would bypass TLS or a forwarded port."""
        direct = self.address.endswith(f":{offer.port}") and not self._endpoint.tls
        if offer.name and direct and self._endpoint.transport == "auto" and offer != self._offer:
            self._drop_unix()
            self._offer = offer
            self._plain, self._shared = (
                _Pool(Target(self.address, offer.token, None, name, shares), self._kind)
                for name, shares in ((offer.name, False), (offer.shared_name, True))
            )

    async def exchange(self, message: bytes | Encode, num_bytes: int, timeout_s: float) -> Buffer:
        """The reply to one message on a predict stream. `num_bytes` is the size of its arrays."""
        deadline = time.monotonic() + timeout_s
        while True:
            pool = self._plain if num_bytes < MIN_REQUEST_BYTES else self._pool_for(num_bytes)
            try:
                (channel, call), fresh = pool.idle.pop(), False
            except IndexError:
                channel, call = pool.open("PolicyService/PredictStream", deadline, timed=False)
                fresh = True
            if call.ended or channel.retired:
                pool.end(channel, call)
                continue
            call.deadline, reply = deadline, None
            try:
                if fresh:
                    channel.dial(call)
                    while pool.target.shares_memory and not (channel.memory or call.ended):
                        await channel.wait(call)
                if isinstance(message, bytes):
                    call.send([message])
                else:
                    if channel.memory is not None:
                        channel.memory.rewind()
                    call.send(message(channel.memory))
                while not (call.replies or call.ended):
                    await channel.wait(call)
                reply = call.replies.popleft() if call.replies else None
            finally:
                if reply is None or pool.closed:
                    pool.end(channel, call)
                else:
                    pool.idle.append((channel, call))
            if reply is not None:
                return reply
            error = call.error or gone(self.address, "the stream was closed")
            if not isinstance(error, UnreachableError) or (fresh and pool is self._tcp):
                raise error
            # Sending a step twice is safe. An idle stream may have been closed long ago; and if a
            # new one fails on the Unix socket, the server is on another machine, or has gone.
            if fresh and not pool.closed:
                self._drop_unix()

    async def call(self, method: str, message: bytes, timeout_s: float) -> bytes:
        """A unary call. `method` is such as "PolicyService/Resolve"."""
        replies = [reply async for reply in self.replies(method, message, timeout_s)]
        if len(replies) != 1:
            raise gone(self.address, f"it gave {len(replies)} replies to one call")
        return replies[0]

    async def replies(self, method: str, message: bytes, timeout_s: float) -> AsyncGenerator[bytes]:
        """Each reply to one message. Closing this cancels the call."""
        deadline = time.monotonic() + timeout_s
        for tries_left in reversed(range(_MAX_TRIES)):
            channel, call = self._tcp.open(method, deadline, timed=True)
            try:
                call.send([message])
                call.end()
                channel.dial(call)
                while call.replies or not call.ended:
                    if call.replies:
                        yield bytes(call.replies.popleft())
                    else:
                        await channel.wait(call)
            finally:
                self._tcp.end(channel, call)
            if call.error is None:
                return
            if not (call.refused and tries_left):
                raise call.error

    def close(self) -> None:
        self._drop_unix()
        self._tcp.close()

    def _pool_for(self, num_bytes: int) -> _Pool:
        if (shared := self._shared) is None or num_bytes >= self._offer.max_message_bytes:
            return self._plain
        in_use = sum(not channel.closed for channel in shared.channels)
        return shared if shared.idle or in_use < _MAX_SHARED else self._plain

    def _drop_unix(self) -> None:
        pools, self._plain, self._shared = (self._plain, self._shared), self._tcp, None
        self._offer = pb.UnixSocket()
        for pool in pools:
            if pool is not None and pool is not self._tcp:
                pool.close()
