"""What the WebSocket fronts share: the port, its guard, and a task for each client."""

import abc
import asyncio
import base64
import contextlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

import picows
import structlog

from ...core.errors import MotorpoolError
from ...core.wire.websocket import WebSocket
from ..dispatch import Dispatch
from ..security import Address, Security, cant_listen
from .ws_client import Client

log = structlog.get_logger()


class WebSocketFront(abc.ABC):
    name: str
    health_path: str

    def __init__(
        self, dispatch: Dispatch, security: Security, alias: str | None, renames: Mapping[str, str]
    ) -> None:
        """`alias` is the model for clients whose path doesn't name one."""
        self.dispatch, self._security, self._alias, self._renames = (
            dispatch,
            security,
            alias,
            renames,
        )
        self._server: asyncio.Server | None = None
        self._loopback = True
        self._clients: set[asyncio.Task[None]] = set()

    @abc.abstractmethod
    async def converse(self, socket: WebSocket, client: Client) -> None:
        """Answers one client until it goes."""

    async def start(self, address: Address) -> Address:
        """Returns the address with the port that it got."""
        self._loopback = address.is_loopback()
        try:
            self._server = await picows.ws_create_server(
                self._admit,
                address.host,
                address.port,
                max_frame_size=self.dispatch.limits.max_message_bytes,
                ssl=self._security.tls and self._security.tls.context(),
                backlog=4096,
            )
        except OSError as error:
            raise cant_listen(address, error) from None
        return Address(address.host, self._server.sockets[0].getsockname()[1])

    async def stop(self) -> None:
        if self._server is not None:
            self._server.close()
        for client in self._clients:
            client.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def serve(self, socket: WebSocket, alias: str | None) -> "asyncio.Task[None]":
        async def run() -> None:
            client = Client(self.dispatch, alias, self._renames, f"{self.name} {socket.peer}")
            try:
                await self.converse(socket, client)
            except Exception:
                log.exception("a WebSocket client couldn't be served")
            finally:
                socket.close(picows.WSCloseCode.GOING_AWAY.value)
                await asyncio.shield(client.close())

        self._clients.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._clients.discard)
        return task

    def _admit(self, request: picows.WSUpgradeRequest) -> Any:
        path = unquote(urlsplit(request.path.decode(errors="replace")).path)
        try:
            self._security.refuse_web_pages(request.headers, loopback=self._loopback)
            if path == self.health_path:
                return _response(HTTPStatus.OK, "OK")
            self._security.authenticate(_as_bearer(request.headers.get("Authorization", "")))
        except MotorpoolError as error:
            return _response(HTTPStatus.UNAUTHORIZED, str(self.dispatch.refused(error)))
        named = path.strip("/")  # These wires allow any path.
        return _Socket(self, named if named in self.dispatch.models.by_alias else self._alias)


class _Socket(WebSocket):
    def __init__(self, front: WebSocketFront, alias: str | None) -> None:
        super().__init__(max_bytes=front.dispatch.limits.max_message_bytes)
        self._front, self._alias = front, alias
        self._serving: asyncio.Task[None] | None = None

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        super().on_ws_connected(transport)
        self._serving = self._front.serve(self, self._alias)

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        super().on_ws_disconnected(transport)
        serving, self._serving = self._serving, None
        if serving is not None:
            serving.cancel()  # Which takes its request out of the queue.


def _as_bearer(authorization: str) -> str:
    """openpi's client sends an Api-Key. vla-eval's can send only a password in its URL."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return "Bearer " + base64.b64decode(value).decode().partition(":")[2]
    return f"Bearer {value}" if scheme.lower() == "api-key" else authorization


def _response(status: HTTPStatus, text: str) -> picows.WSUpgradeResponseWithListener:
    body = f"{text}\n".encode()
    response = (
        picows.WSUpgradeResponse.create_ok_response(body)
        if status is HTTPStatus.OK
        else picows.WSUpgradeResponse.create_error_response(status, body)
    )
    return picows.WSUpgradeResponseWithListener(response, None)
