"""HTTP/2 connections and streams, for a server or a client. Only this module knows of ngh2.

libnghttp2 does the framing, HPACK, flow control and validation, and no I/O. So it runs on the
event loop itself, or in a blocking caller's thread, with no hand-over between threads.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import ngh2

from .fields import Buffer

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

NO_ERROR, CANCEL = ngh2.ErrorCode.NO_ERROR, ngh2.ErrorCode.CANCEL
REFUSED_STREAM = ngh2.ErrorCode.REFUSED_STREAM
MAX_STREAMS = 2**14
"""That a peer may have open on one connection."""
STREAM_WINDOW_BYTES, CONNECTION_WINDOW_BYTES = 2**23, 2**25
"""What a peer may send beyond what has been read, and so the most that is buffered for it."""
MAX_HEADER_BYTES = 2**14

_WRITE_BYTES = 2**18
"""A large body goes out in pieces of this size, whose copies stay in the CPU's cache."""
_SETTINGS: dict[int, int] = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
    ngh2.Setting.MAX_FRAME_SIZE: _WRITE_BYTES,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
    ngh2.Setting.ENABLE_PUSH: 0,
}
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    # A client may cancel all its calls at once. The default takes 1,000 for an attack.
    stream_reset_rate_limit=(2 * MAX_STREAMS, 2000),
)

# Until it has freed one large block, glibc's malloc gives each message's buffers back to the
# kernel. Faulting them in again is a third of a client's time for 1,000 lanes. See mallopt(3).
bytes(2**23)


class Stream:
    """Subclasses override the `on_` methods. Nothing is sent until the connection is flushed, and
    what is sent on a stream that has closed is dropped.
    """

    connection: "Connection"
    id = 0
    paused = False
    """While set, data still comes, but the peer gets no more window for it. `resume` clears it."""
    _unacknowledged = 0
    _outbox: deque[memoryview] | None = None
    _ending: Headers | None = None

    def on_headers(self, headers: Headers, *, last: bool) -> None:
        """A response's headers. If they are the `last` that the peer sends, no `on_end` follows."""

    def on_data(self, data: bytes) -> None: ...

    def on_end(self, trailers: Headers) -> None:
        """The peer has no more to send."""

    def on_drained(self) -> None:
        """After `watch_drain`: all that was written has been handed to the socket."""

    def on_closed(self, code: int | None) -> None:
        """The last call. `code` is HTTP/2's, or None if the connection went."""

    def respond(self, headers: Headers, *, last: bool = False) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self.connection.engine.send_response(self.id, headers, end_stream=last)

    def write(self, data: bytes) -> None:
        try:  # noqa: SIM105
            self.connection.engine.send_data(self.id, data)
        except ngh2.NGH2Error:
            pass

    def write_parts(self, parts: Iterable[Buffer]) -> None:
        """As `write`, but they are copied only as they go. Only `end` may follow before a drain."""
        self._outbox = deque(map(memoryview, parts))
        self.watch_drain()

    def end(self, trailers: Headers = ()) -> None:
        """Says that no more will be sent."""
        if self._outbox:
            self._ending = trailers
            return
        with contextlib.suppress(ngh2.NGH2Error):
            if trailers:
                self.connection.engine.send_trailers(self.id, trailers)
            else:
                self.connection.engine.end_stream(self.id)

    def reset(self, code: int = CANCEL) -> None:
        self._outbox = None
        with contextlib.suppress(ngh2.NGH2Error):
            self.connection.engine.reset_stream(self.id, code)

    def resume(self) -> None:
        self.paused = False
        if self._unacknowledged:
            with contextlib.suppress(ngh2.NGH2Error):
                self.connection.engine.acknowledge_received_data(self._unacknowledged, self.id)
            self._unacknowledged = 0

    def unsent_bytes(self) -> int:
        return self.connection.engine.queued_body_size(self.id)

    def watch_drain(self) -> None:
        if self.id in self.connection.streams:
            self.connection.draining[self] = None

    def receive(self, data: bytes) -> None:
        if self.paused:
            self._unacknowledged += len(data)
        else:
            try:  # noqa: SIM105
                self.connection.engine.acknowledge_received_data(len(data), self.id)
            except ngh2.NGH2Error:
                pass  # The connection ended after this data, which still counts.
        self.on_data(data)

    def advance(self) -> bool:
        """Hands the engine its next piece, or tells of the drain. False if it must still wait."""
        unsent = self.unsent_bytes()
        if self._outbox and unsent < _WRITE_BYTES:
            self.write(_next_piece(self._outbox))
            if not self._outbox and self._ending is not None:
                self.end(self._ending)
        elif unsent:
            return False
        else:
            self.connection.draining.pop(self, None)
            self.on_drained()
        return True


class Connection(asyncio.Protocol):
    """Streams may be opened before there is a transport, of which only `write`, `close` and
    `abort` are used.
    """

    def __init__(self, *, is_client: bool) -> None:
        role = ngh2.Role.CLIENT if is_client else ngh2.Role.SERVER
        self.engine = ngh2.Connection(role, _CONFIGURATION)
        self.engine.initiate_connection(_SETTINGS)
        self.engine.set_local_window_size(CONNECTION_WINDOW_BYTES)
        self.streams: dict[int, Stream] = {}
        self.draining: dict[Stream, None] = {}
        self.transport: Any = None
        self.greeted = self.closed = False
        """Whether the peer has shown that it speaks HTTP/2, and whether it has gone."""
        self.peer_max_streams = MAX_STREAMS
        self._writable = self._flushing = False

    def accept(self, headers: Headers) -> Stream:
        """A server's stream for a new request. Its `on_headers` is called next."""
        raise NotImplementedError

    def can_open(self) -> bool:
        return not self.closed and self.engine.can_send_request

    def open(self, stream: Stream, headers: Headers, *, last: bool = False) -> None:
        stream.connection, stream.id = self, self.engine.send_request(headers, end_stream=last)
        self.streams[stream.id] = stream

    def announce_shutdown(self) -> None:
        """A GOAWAY that refuses nothing: it asks the peer to make its next calls elsewhere."""
        with contextlib.suppress(ngh2.NGH2Error):
            self.engine.send_shutdown_notice()
        self.flush()

    def close(self) -> None:
        """Says GOAWAY, after what can still be sent."""
        self.flush()
        with contextlib.suppress(ngh2.NGH2Error):
            self.engine.terminate_connection()
        self.flush()
        self.abort()

    def abort(self) -> None:
        if not self.closed:
            if self.transport is not None:
                self.transport.abort()
            self.connection_lost(None)

    def flush(self) -> None:
        """Sends all that flow control and the socket allow."""
        if self._flushing:
            return
        self._flushing, engine = True, self.engine
        try:
            while self._writable:
                if data := engine.data_to_send(_WRITE_BYTES):
                    self.transport.write(data)
                if events := engine.events():
                    self._handle(events)
                elif len(data) < _WRITE_BYTES and not (
                    self.draining and any([stream.advance() for stream in [*self.draining]])  # noqa: C419
                ):
                    break
        except ngh2.NGH2Error:
            self.abort()
        finally:
            self._flushing = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        if self.closed:
            transport.abort()
        else:
            self._writable = True
            self.flush()

    def data_received(self, data: Buffer) -> None:
        self._flushing = True  # What the events lead to goes out together.
        try:
            self.engine.receive_data(data)
            self._handle(self.engine.events())
        except ngh2.NGH2Error:
            self.abort()
        finally:
            self._flushing = False
        self.flush()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = not self.closed
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self._writable = True, False
        self.draining.clear()
        while self.streams:
            self.streams.popitem()[1].on_closed(None)

    def _handle(self, events: list[Any]) -> None:
        for event in events:
            if self.closed:
                return
            if type(event) is ngh2.DataReceived:
                if (stream := self.streams.get(event.stream_id)) is not None:
                    stream.receive(event.data)
                    if event.end_stream:
                        stream.on_end(())
            else:
                self._handle_rare(event)

    def _handle_rare(self, event: object) -> None:
        match event:
            case ngh2.RequestReceived(stream_id, headers, last):
                stream = self.streams[stream_id] = self.accept(headers)
                stream.connection, stream.id = self, stream_id
                stream.on_headers(headers, last=last)
            case ngh2.ResponseReceived(stream_id, headers, last) if stream_id in self.streams:
                self.streams[stream_id].on_headers(headers, last=last)
            case ngh2.TrailersReceived(stream_id, headers) if stream_id in self.streams:
                self.streams[stream_id].on_end(headers)
            case ngh2.StreamClosed(stream_id, code, _) if stream_id in self.streams:
                stream = self.streams.pop(stream_id)
                self.draining.pop(stream, None)
                stream.resume()  # The connection's window would else shrink for good.
                stream.on_closed(code)
            case ngh2.SettingsReceived(settings):
                self.greeted = True
                limit = settings.get(ngh2.Setting.MAX_CONCURRENT_STREAMS)
                self.peer_max_streams = self.peer_max_streams if limit is None else limit
            case ngh2.ConnectionClosed():
                self.transport.close()
                self.connection_lost(None)
            case _:
                pass


def _next_piece(parts: deque[memoryview]) -> bytes:
    taken: list[memoryview] = []
    room = _WRITE_BYTES - 1024  # Its HTTP/2 frames' heads go in the same write.
    while parts and room:
        if len(part := parts.popleft()) > room:
            parts.appendleft(part[room:])
        taken.append(part[:room])
        room -= len(taken[-1])
    return b"".join(taken)
