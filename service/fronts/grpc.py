"""The gRPC port. It answers predicts and resets on the event loop, and relays the rest to grpcio.

Clients on this machine are also offered Unix sockets that take those. Those are in Linux's
abstract namespace, so they have the reach of loopback and leave no file.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
from functools import partial
from typing import Any

from ...core.errors import MotorpoolError, OverloadedError, TooLargeError
from ...core.wire import http2, shared
from ...core.wire.framing import FramingError, Status
from ...core.wire.sockets import keep_alive
from ...protos import policy_pb2 as pb
from ..admin import Admin
from ..dispatch import Dispatch
from ..security import Address, Security, cant_listen
from .calls import Call, Peer, Refusal
from .grpc_calls import check_call
from .grpcio import GrpcioFront
from .predict_calls import Predict, PredictStream, Reset
from .relay import Backend, Relayed

_OWN_CALLS = {
    b"/motorpool.v1.PolicyService/Predict": Predict,
    b"/motorpool.v1.PolicyService/PredictStream": PredictStream,
    b"/motorpool.v1.PolicyService/Reset": Reset,
}
_GREETING_TIMEOUT_S = 20.0
_BACKLOG = 4096
_SWEEP_S = 1.0


class GrpcFront:
    def __init__(self, dispatch: Dispatch, admin: Admin, security: Security) -> None:
        self.dispatch, self._security = dispatch, security
        self._grpcio = GrpcioFront(dispatch, admin, security, relayed=True)
        self._servers: list[asyncio.Server] = []
        self.connections: set[_Connection] = set()
        self.backend: str | tuple[str, int] = ""
        self._sweeping: asyncio.Task[None] | None = None

    async def start(self, address: Address) -> Address:
        """Returns the address with the port that it got."""
        loop, security = asyncio.get_running_loop(), self._security
        self.backend = await self._grpcio.start_privately()
        if tls := security.tls and security.tls.context():
            tls.set_alpn_protocols(["h2"])
        accept = partial(_Connection, self, security, relays=True)
        try:
            server = await loop.create_server(accept, **_where(address), ssl=tls, backlog=_BACKLOG)
        except OSError as error:
            raise cant_listen(address, error) from None
        self._servers.append(server)
        self._sweeping = loop.create_task(self._sweep())
        port = server.sockets[0].getsockname()[1]
        if sys.platform == "linux" and not tls:
            self._grpcio.unix_socket = await self._listen_locally(port)
        return Address(address.host, port)

    async def stop_being_ready(self) -> None:
        await self._grpcio.stop_being_ready()
        for connection in [*self.connections]:
            connection.announce_shutdown()

    async def stop(self) -> None:
        if self._sweeping is not None:
            self._sweeping.cancel()
        for server in self._servers:
            server.close()
        await self._grpcio.stop()  # First, since its last replies go out through the connections.
        for connection in [*self.connections]:
            connection.shut_down()

    async def _sweep(self) -> None:
        """Each call may hold an unread reply. Adding them up at every reply would slow them all."""
        limits = self.dispatch.limits
        max_bytes = limits.max_queue_bytes + limits.max_message_bytes
        while True:
            await asyncio.sleep(_SWEEP_S)
            for connection in [*self.connections]:
                if not connection.closed and connection.engine.queued_body_size() > max_bytes:
                    connection.cancel_unread()

    async def _listen_locally(self, port: int) -> pb.UnixSocket:
        """With a token of its own, which Resolve gives out. So the server's tokens guard it too."""
        name, token = f"motorpool-{secrets.token_hex(8)}", secrets.token_urlsafe(16)
        accept = partial(_Connection, self, Security(tokens=frozenset([token])), relays=False)
        offer = pb.UnixSocket(
            name=name,
            shared_name=f"{name}-shared",
            token=token,
            max_message_bytes=self.dispatch.limits.max_message_bytes,
            port=port,
        )
        for path, sharing in ((offer.name, False), (offer.shared_name, True)):
            listening = asyncio.get_running_loop().create_unix_server(
                partial(accept, sharing=sharing), f"\0{path}", backlog=_BACKLOG
            )
            self._servers.append(await listening)
        return offer


def _where(address: Address) -> dict[str, Any]:
    """For `create_server`. Its own socket for [::] would take no IPv4 clients, as grpcio's does."""
    if ":" not in address.host or not socket.has_dualstack_ipv6():
        return {"host": address.host, "port": address.port}
    found = socket.getaddrinfo(address.host, address.port, socket.AF_INET6)[0][4]
    return {"sock": socket.create_server(found, family=socket.AF_INET6, dualstack_ipv6=True)}


class _Connection(http2.Connection):
    def __init__(
        self, front: GrpcFront, security: Security, *, relays: bool, sharing: bool = False
    ) -> None:
        super().__init__(is_client=False)
        self._front, self._security, self._relays, self._sharing = front, security, relays, sharing
        self._peer, self._name = Peer(front.dispatch), ""
        self._backend: Backend | None = None

    def connection_made(self, transport: Any) -> None:
        self._front.connections.add(self)
        self._greeting = asyncio.get_running_loop().call_later(
            _GREETING_TIMEOUT_S, lambda: self.greeted or self.abort()
        )
        if self._relays:
            keep_alive(transport.get_extra_info("socket"))
            host, port, *_ = transport.get_extra_info("peername") or ("", 0)
            self._name = str(Address(host, port))
        try:
            if self._sharing:
                self._share_memory(transport.get_extra_info("socket").fileno())
        except OSError:
            self.abort()
        super().connection_made(transport)

    def accept(self, headers: http2.Headers) -> http2.Stream:
        fields = dict(headers)
        path, kind = fields.get(b":path", b""), fields.get(b"content-type", b"")
        if not kind.startswith(b"application/grpc") or fields[b":method"] != b"POST":
            return _NotGrpc(b"415" if fields[b":method"] == b"POST" else b"405")
        try:
            if sum(len(n) + len(v) + 32 for n, v in headers) > http2.MAX_HEADER_BYTES:
                raise TooLargeError(f"a call's metadata may have {http2.MAX_HEADER_BYTES:,} bytes")
            if path not in _OWN_CALLS and self._relays:
                if self._backend is None or not self._backend.can_open():
                    self._backend = Backend(self._front.backend)
                return Relayed(self._backend, self._peer, self._name)
            if path not in _OWN_CALLS:
                raise FramingError(
                    "this socket takes only predicts and resets", Status.UNIMPLEMENTED
                )
            token = fields.get(b"authorization", b"").decode(errors="replace")
            check_call(self._security, path.decode(), token, from_a_page=b"origin" in fields)
            return _OWN_CALLS[path](self._peer, fields)
        except MotorpoolError as error:
            return Refusal(self._front.dispatch.refused(error))

    def cancel_unread(self) -> None:
        for call in self.streams.values():
            if call.unsent_bytes():
                call.reset()
        self.flush()

    def shut_down(self) -> None:
        for call in [*self.streams.values()]:
            if isinstance(call, Call):
                call.finish(OverloadedError("the server is shutting down", 250))
        self.close()

    def pause_writing(self) -> None:
        """A peer that doesn't read isn't read either, or the answers to it would pile up."""
        super().pause_writing()
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        with contextlib.suppress(RuntimeError):  # The transport has closed.
            self.transport.resume_reading()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._front.connections.discard(self)
        self._greeting.cancel()
        self._peer.memory = None
        if self._backend is not None:
            self._backend.abort()

    def _share_memory(self, number: int) -> None:
        """Sends the first bytes itself, since a transport can't carry a descriptor."""
        descriptor = shared.create(self._front.dispatch.limits.max_message_bytes)
        try:
            with socket.socket(fileno=os.dup(number)) as peer:
                socket.send_fds(peer, [self.engine.data_to_send()], [descriptor])
            self._peer.memory = shared.SharedMemory(descriptor, writable=False)
        finally:
            os.close(descriptor)


class _NotGrpc(Call):
    def __init__(self, status: bytes) -> None:
        self._status = status

    def on_headers(self, headers: http2.Headers, *, last: bool) -> None:
        self.respond([(b":status", self._status)], last=True)
        self.linger()
