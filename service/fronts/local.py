"""The predict stream on a Unix socket, which Resolve offers to clients on this machine.

The socket is in Linux's abstract namespace, so it has the reach of loopback and leaves no file. A
peer must open with a key that only Resolve gives out, so the server's tokens guard it too.
"""

import asyncio
import hmac
import os
import secrets
import socket

from ...core.errors import MotorpoolError
from ...core.wire import shared
from ...core.wire.frames import LENGTH, FramedSocket
from ..dispatch import Dispatch
from ..lone import READ_BY_THE_LOOP
from .predicts import answer_stream_message

_KEY_TIMEOUT_S = 10.0


class LocalFront:
    def __init__(self, dispatch: Dispatch) -> None:
        self.dispatch = dispatch
        self.name = f"motorpool-{secrets.token_hex(8)}"
        self.key = secrets.token_bytes(16)
        self.peers: set[_Peer] = set()
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(
            lambda: _Peer(self), f"\0{self.name}", backlog=4096
        )

    async def stop(self) -> None:
        if self._server is not None:
            self._server.close()
        for peer in list(self.peers):
            peer.close()


class _Peer(FramedSocket):
    def __init__(self, front: LocalFront) -> None:
        super().__init__(max_bytes=len(front.key + shared.WANTED))
        self._front = front
        self._serving: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._front.peers.add(self)
        self._serving = asyncio.create_task(self._serve(self.exchange(None)))

    def connection_lost(self, exc: Exception | None) -> None:
        self._front.peers.discard(self)
        serving, self._serving = self._serving, None  # A cycle would keep its request alive.
        if serving is not None:
            serving.cancel()  # Which takes its request out of the queue.

    async def _serve(self, key: "asyncio.Future[bytes | None]") -> None:
        READ_BY_THE_LOOP.set(True)
        dispatch, ours = self._front.dispatch, self._front.key
        try:
            given = await asyncio.wait_for(key, _KEY_TIMEOUT_S) or b""
            if hmac.compare_digest(given[: len(ours)], ours):
                self.max_bytes = dispatch.limits.max_message_bytes
                memory = self._share_memory() if given[len(ours) :] == shared.WANTED else None
                reply = b"" if memory is None else None
                while (data := await self.exchange(reply)) is not None:
                    if memory is not None:
                        memory.rewind()
                    reply = await answer_stream_message(dispatch, data, memory)
        except (MotorpoolError, OSError):
            pass  # The client tries gRPC next, which has a way to say what is wrong.
        finally:
            self.close()

    def _share_memory(self) -> shared.SharedMemory:
        """Sends the empty message itself, since a transport can't carry a descriptor."""
        descriptor = shared.create(self.max_bytes)
        try:
            number = self._transport.get_extra_info("socket").fileno()
            with socket.socket(fileno=os.dup(number)) as peer:
                socket.send_fds(peer, [LENGTH.pack(0)], [descriptor])
            return shared.SharedMemory(descriptor, writable=False)
        finally:
            os.close(descriptor)
