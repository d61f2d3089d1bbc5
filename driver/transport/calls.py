"""One gRPC call, from the client's side."""

import asyncio
import base64
import contextlib
import time
from collections import deque
from collections.abc import Sequence
from urllib.parse import unquote

from ...core.errors import (
    DeadlineExceededError,
    MotorpoolError,
    TooLargeError,
    UnauthenticatedError,
    UnreachableError,
)
from ...core.wire import codec, framing, http2
from ...core.wire.fields import Buffer
from ...core.wire.framing import Status
from ...protos import policy_pb2 as pb


class Call(http2.Stream):
    refused = False
    """The server says that it never began on it, as with a call that crosses a GOAWAY."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._reader = framing.MessageReader(max_bytes=2**32)
        self.replies: deque[Buffer] = deque()
        self.ended = False
        self.error: MotorpoolError | None = None
        """Why it ended, unless that was well."""
        self.deadline = 0.0
        self.waiter: asyncio.Future[None] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.timer_at = 0.0

    def send(self, parts: Sequence[Buffer]) -> None:
        """One message. The parts of a large one must stay unchanged until the reply."""
        if len(parts) == 1 and isinstance(parts[0], bytes):
            self.write(framing.framed(parts[0]))
        else:
            self.write_parts([framing.PREFIX.pack(0, sum(map(len, parts))), *parts])

    def stop(self, error: MotorpoolError | None) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            self.wake()

    def wake(self) -> None:
        if (waiter := self.waiter) is not None:
            self.waiter = None
            if not waiter.done():
                waiter.set_result(None)

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        fields = dict(headers)
        if last and b"grpc-status" in fields:
            self.on_end(headers)
        elif not fields.get(b"content-type", b"").startswith(b"application/grpc") or last:
            self.stop(gone(self._address, f"HTTP status {fields[b':status'].decode()}"))

    def on_data(self, data: bytes) -> None:
        try:
            while not self.ended and (reply := self._reader.read(data)) is not None:
                if isinstance(reply, framing.Compressed):
                    raise framing.FramingError("a reply is compressed, which wasn't asked for")
                self.replies.append(reply)
                self.wake()
                if not self._reader:
                    return
                data = b""
        except MotorpoolError as error:
            self.stop(gone(self._address, str(error)))

    def on_end(self, trailers: http2.Headers) -> None:
        fields = dict(trailers)
        status = fields.get(b"grpc-status", b"")
        self.stop(None if status == b"0" else self._typed(status, fields))

    def on_closed(self, code: int | None) -> None:
        self.refused = code == http2.REFUSED_STREAM
        if code == http2.CANCEL and time.monotonic() >= self.deadline:
            self.stop(late(self._address))
        self.stop(gone(self._address, "the connection was closed" if code is None else "reset"))

    def _typed(self, status: bytes, fields: dict[bytes, bytes]) -> MotorpoolError:
        with contextlib.suppress(KeyError, ValueError, MotorpoolError):
            data = base64.b64decode(fields[framing.ERROR_KEY] + b"==")
            return codec.decode_error(codec.parse(pb.Error, data))
        why = unquote(fields.get(b"grpc-message", b"the call ended with no status"))
        match int(status) if status.isdigit() else None:
            case Status.DEADLINE_EXCEEDED:
                return late(self._address)
            case Status.RESOURCE_EXHAUSTED:
                return TooLargeError(f"over the server's max-message-bytes: {why}")
            case Status.UNAUTHENTICATED:
                return UnauthenticatedError(why)
            case _:
                return gone(self._address, why)


def late(address: str) -> MotorpoolError:
    return DeadlineExceededError(f"{address} didn't answer within the timeout")


def gone(address: str, why: str) -> MotorpoolError:
    return UnreachableError(f"no motorpool server answers at {address} ({why})")
