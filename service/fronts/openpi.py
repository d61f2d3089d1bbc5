"""openpi's wire, with the RoboArena, BEHAVIOR and Isaac Lab Arena dialects."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import (
    EpisodeLostError,
    InvalidInputError,
    MotorpoolError,
    UnsupportedError,
    kind_of,
)
from ...core.model import as_error
from ...core.packing import MAX_LIST_ITEMS, pack_openpi
from ...core.specs import ModelSpec
from ...core.wire.websocket import WebSocket
from ..dispatch import Dispatch
from ..security import Security
from .websockets import WebSocketFront
from .ws_client import Client, Episode, named, needs_episodes

_INTERNAL_ERROR = 1011
_METADATA = {"batch_inference": True, "max_batch_size": MAX_LIST_ITEMS}
_SPARE_EPISODES = 8
_MAX_BEGUN = 2**16


@dataclass(frozen=True, kw_only=True)
class OpenpiSettings:
    episodes: str | None = None
    """How the clients, which then ask at every step, mark episodes."""
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch("connection|roboarena|behavior|key:.+", self.episodes or "connection"):
            raise InvalidInputError(
                "--openpi-episodes is connection, roboarena, behavior or key:NAME, "
                f"not {self.episodes!r}"
            )

    def check(self, spec: ModelSpec) -> None:
        if self.episodes is None and (why := needs_episodes(spec)):
            raise UnsupportedError(
                f"this policy can't be served to stock openpi clients: {why}, but they never "
                "signal a reset, and skip the steps that they play from a chunk. If this port's "
                "clients ask at every step, say how they mark episodes with --openpi-episodes"
            )


class OpenpiFront(WebSocketFront):
    name = "openpi"
    health_path = "/healthz"

    def __init__(
        self,
        dispatch: Dispatch,
        security: Security,
        alias: str | None,
        renames: Mapping[str, str],
        settings: OpenpiSettings,
    ) -> None:
        """Raises UnsupportedError if no served model could be served here."""
        super().__init__(dispatch, security, alias, renames)
        self._settings = settings
        self._begun: OrderedDict[Hashable, None] = OrderedDict()
        self._hello = pack_openpi(_METADATA if settings.metadata is None else settings.metadata)
        specs = [v.model.spec for v in dispatch.models.listing() if alias in (None, v.alias)]
        if specs and all(map(needs_episodes, specs)):
            settings.check(specs[0])

    async def converse(self, socket: WebSocket, client: Client) -> None:
        socket.send(self._hello)
        if self._settings.episodes is not None:
            client.mark_episodes()
        dialogue = _Dialogue(client, self._settings, self._begun)
        while (data := await socket.receive()) is not None:
            try:
                if (reply := await dialogue.answer(data)) is not None:
                    socket.send(reply)
            except Exception as cause:
                error = as_error(cause)
                socket.send(f"{kind_of(error).name.lower()}: {error}"[:4000])
                socket.close(_INTERNAL_ERROR)
                return


class _Dialogue:
    def __init__(
        self, client: Client, settings: OpenpiSettings, begun: OrderedDict[Hashable, None]
    ) -> None:
        """`begun` has the latest ids, of all the port's clients, that no reset has ended."""
        self._client, self._settings, self._begun = client, settings, begun
        self._just_reset = False
        self._checked: ModelSpec | None = None
        self._behavior = settings.episodes == "behavior"
        self._id_key = {"roboarena": "session_id"}.get(marks := settings.episodes or "")
        self._id_is_required = marks.startswith("key:")
        if self._id_is_required:
            self._id_key = marks.removeprefix("key:")
        self._episodes: OrderedDict[Hashable, Episode] = OrderedDict()
        self._max_episodes = _SPARE_EPISODES

    async def answer(self, data: bytes | str) -> bytes | str | None:
        start = time.perf_counter()
        message = self._client.unpack(data)
        if "endpoint" in message or "reset" in message:
            if _is(message.pop("endpoint", None), "reset"):
                await self._reset()
                return "reset successful"
            if _is(message.pop("reset", None), True):
                self._behavior = True
                return await self._reset()  # A reply would be taken for the next action.
        reply: dict[str, Any]
        if type(batch := message.get("batch")) is not list:
            reply = await self._infer(message, self._episode_of(message), 0)
        else:
            reply = {"batch": await self._infer_batch(batch)}
        while len(self._episodes) > self._max_episodes:  # No dialect says when an id has ended.
            await self._episodes.popitem(last=False)[1].end()
        reply["server_timing"] = {"infer_ms": (time.perf_counter() - start) * 1000}
        return pack_openpi(reply)

    async def _infer_batch(self, batch: list[Any]) -> list[dict[str, Any]]:
        episodes = [self._episode_of(message) for message in batch]
        if None not in episodes and len(set(episodes)) < len(episodes):
            raise self._invalid("each row of a batch needs its own id: see --openpi-episodes key:")
        self._max_episodes = max(self._max_episodes, 2 * len(batch) + _SPARE_EPISODES)
        rows = map(self._infer, batch, episodes, range(len(batch)))
        replies: list[dict[str, Any]] = []
        for reply in await asyncio.gather(*rows, return_exceptions=True):
            if isinstance(reply, BaseException):
                raise reply
            replies.append(reply)
        return replies

    async def _infer(self, message: Any, episode: Episode | None, row: int) -> dict[str, Any]:
        if episode is None:
            return named("actions", await self._client.chunk(message, row))
        action = await episode.act(message)
        if self._behavior:
            return named("action", action)
        # A chunk of one frame: a client that would play more fails, instead of skipping steps.
        return named("actions", {key: np.asarray(frame)[None] for key, frame in action.items()})

    def _episode_of(self, message: Any) -> Episode | None:
        """None where the client plays whole chunks itself."""
        if self._settings.episodes is None:
            if (spec := self._client.spec) is not self._checked:
                try:
                    self._settings.check(spec)
                except MotorpoolError as error:
                    raise self._client.refused(error) from None
                self._checked = spec
            if not self._behavior:
                return None
        key = self._id_of(message)
        if key not in self._episodes:
            self._begin(key)
        self._episodes.move_to_end(key)
        return self._episodes[key]

    def _id_of(self, message: Any) -> Hashable:
        if self._id_key is None or not isinstance(message, dict):
            return None
        key = message.get(self._id_key)
        key = key.item() if isinstance(key, np.generic | np.ndarray) and key.size == 1 else key
        if not (isinstance(key, int) or (isinstance(key, str) and len(key) <= 256)) and (
            key is not None or self._id_is_required
        ):
            raise self._invalid(
                f"{self._id_key!r} must be the episode's id: short text or a number"
            )
        return key

    def _begin(self, key: Hashable) -> None:
        if key in self._begun and not self._just_reset and needs_episodes(self._client.spec):
            raise self._client.refused(
                EpisodeLostError(
                    f"the episode {key!r:.80} began on another connection, or was idle while too "
                    "many others began. Each episode needs an id that has never been used"
                )
            )
        self._episodes[key], self._just_reset = self._client.begin(), False
        if key is not None:
            self._begun[key] = None
        if len(self._begun) > _MAX_BEGUN:
            self._begun.popitem(last=False)

    async def _reset(self) -> None:
        self._just_reset = True
        while self._episodes:
            key, episode = self._episodes.popitem()
            self._begun.pop(key, None)
            await episode.end()

    def _invalid(self, problem: str) -> MotorpoolError:
        return self._client.refused(InvalidInputError(problem))


def _is(value: Any, wanted: str | bool) -> bool:
    return isinstance(value, type(wanted) | np.bool_) and bool(value == wanted)
