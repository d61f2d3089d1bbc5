"""Passes a call, as bytes, to the grpcio server in this process, and its answer back."""

import asyncio

from ...core.errors import OverloadedError
from ...core.wire import http2
from ...core.wire.sockets import connect_unix
from .predict_calls import Call

PEER_KEY = "motorpool-peer"
"""The header in which grpcio is told the client's address."""


class Backend(http2.Connection):
    """To grpcio. Each client's connection has its own, so that none can spoil another's calls."""

    def __init__(self, address: str | tuple[str, int]) -> None:
        super().__init__(is_client=True)
        self._connecting = asyncio.create_task(self._connect(address))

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

    other: "_Half | None" = None

    def on_data(self, data: bytes) -> None:
        if (other := self.other) is not None:
            self.paused = True
            other.write(data)
            other.watch_drain()
            other.connection.flush()

    def on_end(self, trailers: http2.Headers) -> None:
        if (other := self.other) is not None:
            other.end(trailers)
            other.connection.flush()

    def on_drained(self) -> None:
        if (other := self.other) is not None:
            other.resume()
            other.connection.flush()


class Relayed(_Half, Call):
    """The client's half."""

    def __init__(self, backend: Backend, peer: str) -> None:
        self._backend, self._peer = backend, (PEER_KEY.encode(), peer.encode())

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self._half_closed, self.other = last, _Upstream(self)
        own = [header for header in headers if header[0] != self._peer[0]]
        self._backend.open(self.other, [*own, self._peer], last=last)
        self._backend.flush()

    def on_end(self, trailers: http2.Headers) -> None:
        self._half_closed = True
        super().on_end(())

    def on_closed(self, code: int | None) -> None:
        super().on_closed(code)
        if (upstream := self.other) is not None:
            self.other = upstream.other = None
            upstream.reset()
            upstream.connection.flush()

    def pass_back(self, headers: http2.Headers, *, last: bool) -> None:
        self._responded = True
        self.respond(headers, last=last)
        self.connection.flush()


class _Upstream(_Half):
    """The half on the connection to grpcio."""

    def __init__(self, client: Relayed) -> None:
        self.other, self._complete = client, False

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self._complete = last
        if isinstance(self.other, Relayed):
            self.other.pass_back(headers, last=last)

    def on_end(self, trailers: http2.Headers) -> None:
        self._complete = True
        super().on_end(trailers)

    def on_closed(self, code: int | None) -> None:
        if isinstance(client := self.other, Relayed):
            self.other = client.other = None
            if self._complete:
                client.linger()
            else:
                client.finish(OverloadedError("the server ended the call", 100))
