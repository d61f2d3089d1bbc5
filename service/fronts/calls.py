"""What every call on the gRPC port has: a way to end, and a share of its connection's limits."""

import asyncio
from dataclasses import dataclass

from ...core.errors import MotorpoolError, OverloadedError
from ...core.wire import framing, http2
from ...core.wire.shared import SharedMemory
from ..dispatch import Dispatch

HEAD = ((b":status", b"200"), framing.CONTENT_TYPE, (b"grpc-accept-encoding", b"gzip,deflate"))
_LINGER_S = 1.0
"""How long a client has to read the end of a call that it hasn't finished sending."""


@dataclass
class Peer:
    """What one connection's calls share."""

    dispatch: Dispatch
    memory: SharedMemory | None = None
    arriving_bytes: int = 0
    """The size of the messages that have begun to come, and haven't been taken up."""

    def count_arriving(self, before: int, now: int) -> None:
        """For one call's. Raises OverloadedError, having counted it, unless it is the only one."""
        self.arriving_bytes += now - before
        if now > before and self.arriving_bytes > max(
            limit := self.dispatch.limits.max_queue_bytes, now
        ):
            why = f"more is arriving on this connection than max-queue-bytes, {limit:,}"
            raise OverloadedError(why, 100)


class Call(http2.Stream):
    """As it is, it only ends: with `finish`. What the client still sends is dropped."""

    _responded = _finished = _half_closed = False
    _timer: asyncio.TimerHandle | None = None

    def finish(self, error: MotorpoolError | None) -> None:
        if self._finished:
            return
        if self._responded:
            self.end(framing.trailers(error))
        else:
            self.respond([*HEAD, *framing.trailers(error)], last=True)
        self.linger(failed=error is not None)

    def linger(self, *, failed: bool = False) -> None:
        """Once its end has been written. The stream is reset if the client doesn't close it."""
        self._stop()
        if failed or not self._half_closed:
            self._timer = asyncio.get_running_loop().call_later(_LINGER_S, self._give_up)
        self.resume()
        self.connection.flush()

    def on_closed(self, code: int | None) -> None:
        self._stop()

    def _stop(self) -> None:
        self._finished = True
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _give_up(self) -> None:
        self.reset(http2.CANCEL if self.unsent_bytes() else http2.NO_ERROR)
        self.connection.flush()


class Refusal(Call):
    def __init__(self, error: MotorpoolError) -> None:
        self._error = error.with_traceback(None)

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self.finish(self._error)
