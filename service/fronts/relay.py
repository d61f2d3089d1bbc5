"""Passes a call, as bytes, to the grpcio server in this process, and its answer back."""

import asyncio

from ...core.errors import MotorpoolError, OverloadedError
from ...core.wire import http2
from ...core.wire.sockets import connect_unix
from .calls import Call, Peer

PEER_KEY = "motorpool-peer"
"""The header in which grpcio is told the client's address."""


class Backend(http2.Connection):
    """To grpcio. Each client's connection has its own, so that none can spoil another's calls."""

    def __init__(self, address: str | tuple[str, int]) -> None:
        super().__init__(is_client=True)
        self._connecting = asyncio.create_task(self._connect(address))
        self._unflushed: dict[http2.Connection, None] = {}

    def flush_soon(self, connection: http2.Connection) -> None:
        """This one or the client's, once a turn of the loop: a flush visits each waiting stream."""
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._unflushed[connection] = None

    def _flush_all(self) -> None:
        connections, self._unflushed = self._unflushed, {}
        for connection in connections:
            connection.flush()

    async def _connect(self, address: str | tuple[str, int]) -> None:
        loop = asyncio.get_running_loop()
        try:
            if isinstance(address, str):
                await loop.create_unix_connection(lambda: self, sock=connect_unix(address))
            else:
                await loop.create_connection(lambda: self, *address)
        except OSError:
            self.abort()


class _Half(http2.Stream):
    """What it receives is written to the other half, and the sender gets more window only once
    that has gone. So the slower end sets the pace, and nothing piles up here.
    """

    backend: Backend
    other: "_Half | None" = None

    def on_data(self, data: bytes) -> None:
        if (other := self.other) is not None:
            self.paused = True
            other.write(data)
            other.watch_drain()
            self.backend.flush_soon(other.connection)

    def on_end(self, trailers: http2.Headers) -> None:
        if (other := self.other) is not None:
            other.end(trailers)
            self.backend.flush_soon(other.connection)

    def on_drained(self) -> None:
        if (other := self.other) is not None:
            other.resume()
            self.backend.flush_soon(other.connection)


class Relayed(_Half, Call):
    """The client's half. grpcio gathers each message whole, so what it has been sent since it last
    answered counts as arriving.
    """

    def __init__(self, backend: Backend, peer: Peer, address: str) -> None:
        self.backend, self._peer, self._address = backend, peer, address.encode()
        self._arriving = 0

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self._half_closed, self.other = last, _Upstream(self)
        own = [header for header in headers if header[0] != PEER_KEY.encode()]
        self.backend.open(self.other, [*own, (PEER_KEY.encode(), self._address)], last=last)
        self.backend.flush_soon(self.backend)

    def on_data(self, data: bytes) -> None:
        if self._finished:
            return
        try:
            self._count(self._arriving + len(data))
        except MotorpoolError as error:
            self.finish(error)
        else:
            super().on_data(data)

    def on_end(self, trailers: http2.Headers) -> None:
        self._half_closed = True
        super().on_end(())

    def write(self, data: bytes) -> None:
        self._count(0)
        super().write(data)

    def pass_back(self, headers: http2.Headers, *, last: bool) -> None:
        self._responded = True
        self.respond(headers, last=last)
        self.backend.flush_soon(self.connection)

    def pass_close(self, code: int | None, *, complete: bool) -> None:
        self.other = None
        if complete and self._half_closed:
            self._stop()
        elif complete:
            self.linger()
        elif code is None:
            self.finish(OverloadedError("the server ended the call", 100))
        else:  # The code tells the client whether to try again.
            self._stop()
            self.reset(code)
            self.backend.flush_soon(self.connection)

    def _count(self, arriving: int) -> None:
        before, self._arriving = self._arriving, arriving
        self._peer.count_arriving(before, arriving)

    def _stop(self) -> None:
        super()._stop()
        self._count(0)
        if (upstream := self.other) is not None:
            self.other = upstream.other = None
            upstream.reset()
            self.backend.flush_soon(self.backend)


class _Upstream(_Half):
    """The half on the connection to grpcio."""

    def __init__(self, client: Relayed) -> None:
        self.backend, self.other, self._complete = client.backend, client, False

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self._complete = last
        if isinstance(self.other, Relayed):
            self.other.pass_back(headers, last=last)

    def on_end(self, trailers: http2.Headers) -> None:
        self._complete = True
        super().on_end(trailers)

    def on_closed(self, code: int | None) -> None:
        if isinstance(client := self.other, Relayed):
            self.other = None
            client.pass_close(code, complete=self._complete)
