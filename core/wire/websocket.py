"""One end of a WebSocket, as whole messages to await. It holds only a bounded number of them."""

import asyncio
from collections import deque
from typing import Any

from picows import WSCloseCode, WSFrame, WSListener, WSMsgType, WSTransport

_MAX_WAITING = 16
_CLOSE_TIMEOUT_S = 2.0
_BINARY, _TEXT, _CONTINUATION = WSMsgType.BINARY, WSMsgType.TEXT, WSMsgType.CONTINUATION


class WebSocket(WSListener):
    def __init__(self, *, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._transport: WSTransport
        self._messages: deque[bytes | str] = deque()
        self._held_bytes = 0
        self._fragments, self._kind = bytearray(), _BINARY
        self._waiter: asyncio.Future[None] | None = None
        self._reading = self._writable = True
        self.closed = False

    @property
    def peer(self) -> str:
        """The other end's host and port."""
        return ":".join(
            map(str, self._transport.underlying_transport.get_extra_info("peername", ())[:2])
        )

    async def receive(self) -> bytes | str | None:
        """None once it has closed. It first waits for the peer to take what it has been sent."""
        while not (self.closed or (self._messages and self._writable)):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if not self._messages:
            return None
        message = self._messages.popleft()
        self._held_bytes -= len(message)
        if not (self._reading or self._messages or self.closed):
            self._reading = True
            self._transport.underlying_transport.resume_reading()
        return message

    def send(self, message: bytes | str) -> None:
        if isinstance(message, bytes):
            self._transport.send(_BINARY, message)
        else:
            self._transport.send(_TEXT, message.encode(errors="replace"))

    def close(self, code: int = WSCloseCode.OK.value) -> None:
        if not self.closed:
            self.closed = True
            self._transport.send_close(WSCloseCode(code))
            # Hanging up on unread data resets the connection, which can lose what was just sent.
            asyncio.get_running_loop().call_later(
                _CLOSE_TIMEOUT_S, self._transport.disconnect, False
            )
            self._wake()

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._transport = transport

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self.closed = True
        self._wake()

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        kind: Any = frame.msg_type
        if kind == _BINARY and frame.fin and not self.closed:
            self._add(frame.get_payload_as_bytes())
        elif kind == WSMsgType.CLOSE:
            self.close()
            transport.disconnect()
        elif kind in (_BINARY, _TEXT, _CONTINUATION) and not self.closed:
            self._kind = self._kind if kind == _CONTINUATION else kind
            self._fragments += frame.get_payload_as_memoryview()
            if len(self._fragments) > self._max_bytes:
                self.close(WSCloseCode.MESSAGE_TOO_BIG.value)
            elif frame.fin:
                whole, self._fragments = self._fragments, bytearray()
                self._add(whole.decode(errors="replace") if self._kind == _TEXT else bytes(whole))

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._wake()

    def _add(self, message: bytes | str) -> None:
        self._messages.append(message)
        self._held_bytes += len(message)
        if self._reading and (
            len(self._messages) > _MAX_WAITING or self._held_bytes > self._max_bytes
        ):
            self._reading = False
            self._transport.underlying_transport.pause_reading()
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
