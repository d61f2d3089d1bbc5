"""Predict, PredictStream and Reset, answered on the event loop from HTTP/2's own streams."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...core.columns import MAX_BYTES, Packed
from ...core.errors import MotorpoolError
from ...core.model import Result
from ...core.rows import PredictRequest
from ...core.wire import codec, framing, http2
from ...core.wire.fields import Buffer, varint
from ...core.wire.framing import Compressed, FramingError
from ...core.wire.templates import RequestTemplate, reply_template, request_template
from ...protos import policy_pb2 as pb
from ..loop import late
from ..requests import Answers, Request
from .calls import HEAD, Call, Peer
from .predicts import reset, submit_stream_message, submit_unary

_UNCOUNTED_BYTES = 2**14
"""A whole message this small is bounded well enough by the number of streams."""


class _PredictCall(Call):
    _expanding: asyncio.Future[bytes] | None = None

    def __init__(self, peer: Peer, headers: dict[bytes, bytes]) -> None:
        """Raises MotorpoolError."""
        self._peer, self._dispatch = peer, peer.dispatch
        self._max_bytes = peer.dispatch.limits.max_message_bytes
        self._reader, self._arriving = framing.MessageReader(max_bytes=self._max_bytes), 0
        self._encoding = headers.get(b"grpc-encoding", b"identity")
        self._requests: Sequence[Request] = ()
        self._deadline = None
        if (timeout := headers.get(b"grpc-timeout")) is not None:
            timeout_s = framing.parse_timeout(timeout)
            self._deadline = time.monotonic() + timeout_s
            # The intake goes first where it has the request, since it counts it as expired.
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(timeout_s + 0.003, self.finish, late(timeout_s))

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        if last:
            self.on_end(())

    def _next_message(self, data: bytes) -> Buffer | Compressed | None:
        """Raises MotorpoolError."""
        message = self._reader.read(data)
        if (arriving := self._reader.expected_bytes) != self._arriving:
            self._count(arriving)
        return message

    def _count(self, arriving: int) -> None:
        before, self._arriving = self._arriving, arriving
        self._peer.count_arriving(before, arriving)

    def _take(self, message: Buffer | Compressed) -> None:
        if isinstance(message, Compressed):  # A few kilobytes can take a second to expand.
            self._expand(message)
            return
        if self._peer.memory is not None:
            self._peer.memory.rewind()
        try:
            self._submit(message)
        except MotorpoolError as error:
            self._refuse(error)

    def _expand(self, message: Compressed) -> None:
        try:
            self._count(len(message.data))
        except MotorpoolError as error:
            self._refuse(error)
            return
        work = partial(framing.decompress, message, self._encoding, max_bytes=self._max_bytes)
        self._expanding = asyncio.get_running_loop().run_in_executor(None, work)
        self._expanding.add_done_callback(self._expanded)

    def _expanded(self, message: asyncio.Future[bytes]) -> None:
        self._expanding = None
        self._count(0)
        if message.cancelled():
            return
        if isinstance(error := message.exception(), MotorpoolError):
            self._refuse(error)
        elif not self._finished:
            self._take(message.result())

    def _submit(self, message: Buffer) -> None:
        raise NotImplementedError

    def _refuse(self, error: MotorpoolError) -> None:
        self.finish(self._dispatch.refused(error))

    def _stop(self) -> None:
        super()._stop()
        requests, self._requests = self._requests, ()
        for request in requests:
            request.cancel()
        if self._expanding is not None:
            self._expanding.cancel()
        self._peer.arriving_bytes -= self._arriving
        self._reader, self._arriving = framing.MessageReader(max_bytes=0), 0


class _Unary(_PredictCall):
    _message: Buffer | Compressed | None = None

    def on_data(self, data: bytes) -> None:
        if self._finished or not data:
            return
        try:
            first, size = self._message is None, self._arriving or len(data)
            self._message = self._next_message(data) if first else self._message
            if not first or (self._message is not None and self._reader):
                raise FramingError("this call takes one message", framing.Status.UNIMPLEMENTED)
            if size > _UNCOUNTED_BYTES and self._message is not None:
                self._count(size)  # It is held until the client closes its side.
        except MotorpoolError as error:
            self._message = None
            self._refuse(error)

    def on_end(self, trailers: http2.Headers) -> None:
        self._half_closed, message, self._message = True, self._message, None
        if self._finished:
            return
        if self._arriving:
            self._count(0)
        if message is not None:
            self._take(message)
        elif self._reader:
            self._refuse(FramingError("the call ended before its message was whole"))
        else:
            self._refuse(FramingError("this call takes one message", framing.Status.UNIMPLEMENTED))

    def _reply(self, reply: bytes | MotorpoolError) -> None:
        if isinstance(reply, bytes):
            self._responded = True
            self.respond(HEAD)
            self.write(framing.framed(reply))
        self.finish(None if isinstance(reply, bytes) else reply)


class Predict(_Unary):
    def _submit(self, message: Buffer) -> None:
        timeout_s = self._deadline and self._deadline - time.monotonic()
        requests = submit_unary(self._dispatch, message, self._peer.memory, timeout_s, self._reply)
        self._requests = () if self._finished else requests


class Reset(_Unary):
    """It comes with every episode, and through grpcio would cost as much as twenty steps."""

    def _submit(self, message: Buffer) -> None:
        try:
            dropping = reset(self._dispatch, codec.parse(pb.ResetRequest, message))
        except MotorpoolError as error:
            self.finish(error)
        else:
            dropping.add_done_callback(lambda _: self._reply(b""))


class PredictStream(_PredictCall):
    """It is `paused` from a message's arrival until the reply has gone, so a client that sends
    without reading is held back by flow control.
    """

    _template: RequestTemplate | None = None
    _answered, _last_size = True, 0

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self._responded = True
        self.respond(HEAD)
        super().on_headers(headers, last=last)

    def on_data(self, data: bytes) -> None:
        if self._finished:
            return
        if not self.paused and self.unsent_bytes():
            self.paused = True
            self.watch_drain()
        if self.paused:
            self._reader.hold(data)
        else:
            self._read(data)

    def on_end(self, trailers: http2.Headers) -> None:
        self._half_closed = True
        if not self.paused:
            self._read(b"")

    def on_drained(self) -> None:
        # On the loop's next turn, so that a client that sent many messages doesn't hold it.
        asyncio.get_running_loop().call_soon(self._read_held)

    def reply(self, message: bytes) -> None:
        """The connection must be flushed."""
        self._requests, self._answered = (), True
        self.write(framing.framed(message))
        if self._half_closed or self._reader:
            self.watch_drain()
        else:
            self.resume()

    def send(self, message: bytes) -> None:
        self.reply(message)
        self.connection.flush()

    def _read_held(self) -> None:
        self._read(b"")
        if not self.paused or self._finished or self._reader.expected_bytes:
            self.resume()
        self.connection.flush()

    def _read(self, data: bytes) -> None:
        if self._finished:
            return
        try:
            message = self._next_message(data)
            if message is None and self._half_closed and self._reader:
                raise FramingError("the call ended before its message was whole")
        except MotorpoolError as error:
            self._refuse(error)
            return
        self.paused = message is not None
        if message is not None:
            self._take(message)
        elif self._half_closed:
            self.finish(None)

    def _submit(self, message: Buffer) -> None:
        if (template := self._template) and (blanks := template.read(message)):
            self._requests = (request := _Templated(self, template, blanks[1:]),)
            self._dispatch.submit(blanks[0].decode(errors="replace"), request)
            return
        self._answered = False
        parsed, requests = submit_stream_message(
            self._dispatch, message, self._peer.memory, self.send
        )
        self._requests = () if self._answered else requests
        repeated, self._last_size = len(message) == self._last_size, len(message)
        alone = len(parsed.requests) == len(requests) == 1 and self._peer.memory is None
        if repeated and alone and len(message) <= MAX_BYTES:
            route_id, packed = parsed.requests[0].route_id.encode(), requests[0].packed()
            if 0 < len(route_id) <= 64 and packed:
                self._template = request_template(packed[0], len(route_id), parsed.timeout_ms)


class _Templated(Request):
    """One that has the form of its stream's last. Its batch decodes it."""

    def __init__(
        self, stream: PredictStream, template: RequestTemplate, columns: Sequence[bytes]
    ) -> None:
        super().__init__(columns[0], template.layout.num_bytes, template.timeout_s)
        self.stream, self._packed = stream, (template.layout, columns)

    def rows(self) -> PredictRequest:
        return self._packed[0].merge([self._packed[1]])

    def packed(self) -> Packed:
        return self._packed

    def answer(self, result: Result) -> None:
        self.stream.send(codec.encode_results([result]))

    @classmethod
    def answer_all(cls, requests: "Sequence[tuple[int, Any]]", answers: Answers) -> None:
        actions, faults, (_, adapt_s, forward_s, batch_rows), *_ = answers.prediction
        template = reply_template(actions, answers.usage, answers.version, batch_rows)
        if template is None or faults:
            super().answer_all(requests, answers)
            return
        columns = [*zip([v.tobytes() for v in actions.values()], template.sizes, strict=True)]
        shared, connection = (adapt_s, forward_s, varint(batch_rows)), None
        for index, request in requests:
            own = [data[index * size : (index + 1) * size] for data, size in columns]
            queue_s = max(answers.queued_until - request.arrived, 0.0)
            # Replies on one connection go out in one write.
            if connection is not None and connection is not request.stream.connection:
                connection.flush()
            connection = request.stream.connection
            request.stream.reply(template.write((*own, queue_s, *shared)))
        if connection is not None:
            connection.flush()
