"""A client that costs less than either server, on the wire that the setting `wire` names.

It packs each observation once, and unpacks only the replies that are checked.
"""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
import picows

from motorpool.core.packing import pack_openpi, pack_vla_eval, unpack

from . import TOKEN, AsyncAct, Job, Observation, as_map

_BINARY = picows.WSMsgType.BINARY


class _Reply:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        message = unpack(self._data)
        return message.get("payload", message)["actions"]


class _Socket(picows.WSListener):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[_Reply] = self._loop.create_future()

    def ask(self, message: bytes) -> asyncio.Future[_Reply]:
        self.reply = self._loop.create_future()
        self._transport.send(_BINARY, message)
        return self.reply

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        self._transport = transport

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        data = frame.get_payload_as_bytes()
        # Both wires' errors must stop the load, or they would count as answers.
        if frame.msg_type == _BINARY and b"\xa4type\xa5error" not in data:
            self.reply.set_result(_Reply(data))
        elif frame.msg_type != picows.WSMsgType.PING and not self.reply.done():
            self.reply.set_exception(ConnectionError(f"the server sent {data[-200:]!r}"))

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        if not self.reply.done():
            self.reply.set_exception(ConnectionError("the server hung up"))


def _vla_eval(payload: dict[str, Any], kind: str = "observation") -> bytes:
    return pack_vla_eval({"type": kind, "payload": payload, "seq": 1, "timestamp": 0.0})


@contextlib.asynccontextmanager
async def connect_async(job: Job) -> AsyncGenerator[AsyncAct]:
    is_openpi = job.settings["wire"] == "openpi"
    password = base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    headers = {"Authorization": f"Api-Key {TOKEN}" if is_openpi else f"Basic {password}"}
    transport, socket = await picows.ws_connect(
        _Socket, f"ws://{job.address}/", extra_headers=headers
    )
    if is_openpi:
        await socket.reply
    else:
        await socket.ask(_vla_eval({"protocol_version": 1}, "hello"))
        transport.send(_BINARY, _vla_eval({"task": {}}, "episode_start"))
    pack, packed = pack_openpi if is_openpi else _vla_eval, {}

    def act(observation: Observation) -> asyncio.Future[_Reply]:
        if (key := id(observation)) not in packed:  # The load holds them, so no id is reused.
            packed[key] = pack(as_map(observation))
        return socket.ask(packed[key])

    yield act
    transport.send_close(picows.WSCloseCode.OK)
    transport.disconnect()
    await transport.wait_disconnected()
