"""The vla-eval harness's wire, version 1. Its client asks at every step and applies one action."""

import importlib.metadata
import time
from typing import Any

from ...core.errors import EpisodeLostError, InvalidInputError, UnsupportedError, kind_of
from ...core.model import as_error
from ...core.packing import pack_vla_eval
from ...core.wire.websocket import WebSocket
from .websockets import WebSocketFront
from .ws_client import Client, Episode, named, needs_episodes

_VERSION = 1


class VlaEvalFront(WebSocketFront):
    name = "vla-eval"
    health_path = "/health"

    async def converse(self, socket: WebSocket, client: Client) -> None:
        dialogue = _Dialogue(client)
        while (data := await socket.receive()) is not None:
            seq = 0
            try:
                message = client.unpack(data)
                if type(number := message.get("seq")) is int:
                    seq = number
                reply = await dialogue.answer(message.get("type"), message.get("payload"))
            except Exception as cause:
                error = as_error(cause)
                reply = "error", {"error": f"{kind_of(error).name.lower()}: {error}"[:4000]}
            if reply is not None:
                kind, payload = reply
                socket.send(
                    pack_vla_eval(
                        {"type": kind, "payload": payload, "seq": seq, "timestamp": time.time()}
                    )
                )


class _Dialogue:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._episode: Episode | None = None
        self._started = False
        self._seed: int | None = None

    async def answer(self, kind: Any, payload: Any) -> tuple[str, Any] | None:
        if not isinstance(kind, str) or not isinstance(payload, dict):
            raise self._client.refused(InvalidInputError("a message has a type and a payload"))
        if kind == "observation":
            if self._episode is None or not (
                self._started or self._episode.spec is self._client.spec
            ):
                self._episode = self._begin()
            return "action", named("actions", await self._episode.act(payload))
        if kind == "hello":
            return "hello", _hello(payload)
        if kind in ("episode_start", "episode_end"):
            # These get no reply, so whatever could fail is left to the first observation.
            ended, self._episode = self._episode, None
            self._started, self._seed = kind == "episode_start", _seed(payload.get("task"))
            self._client.mark_episodes()
            if ended is not None:
                await ended.end()
        elif kind != "error":
            raise self._client.refused(InvalidInputError(f"no message has the type {kind!r:.40}"))
        return None

    def _begin(self) -> Episode:
        if self._started:
            return self._client.begin(self._seed)
        if why := needs_episodes(self._client.spec):
            raise self._client.refused(
                EpisodeLostError(
                    f"no episode has started on this connection, and the policy needs one: {why}"
                )
            )
        return self._client.unmarked()


def _hello(payload: dict[Any, Any]) -> dict[str, Any]:
    if (version := payload.get("protocol_version", _VERSION)) != _VERSION:
        raise UnsupportedError(f"this server speaks version {_VERSION}, not {version!r:.40}")
    return {
        "protocol_version": _VERSION,
        "harness_version": f"motorpool {importlib.metadata.version('motorpool')}",
        "model_server": "motorpool",
        "capabilities": {},
    }


def _seed(task: Any) -> int | None:
    """The task's seed, or else its episode's index."""
    seed = task.get("seed", task.get("episode_idx")) if isinstance(task, dict) else None
    return seed if type(seed) is int and seed >= 0 else None
