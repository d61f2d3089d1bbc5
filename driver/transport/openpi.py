"""A policy on an openpi server, as a RuntimeModel."""

import asyncio
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import picows

from ...adapters.spaces.matched import MatchedModel
from ...core.checks import check_request, nan_faults
from ...core.errors import (
    BackendFailedError,
    BrokenReplyError,
    DeadlineExceededError,
    EpisodeLostError,
    InvalidInputError,
    MotorpoolError,
    UnauthenticatedError,
    UnreachableError,
    listed,
)
from ...core.model import RuntimeModel
from ...core.nesting import nest, renamed
from ...core.packing import pack_openpi, unpack
from ...core.rows import Prediction, PredictRequest, RowFault, Timing, stitch
from ...core.specs import BYTES, UNNAMED, Array, ModelSpec, Playback, Spaces
from ...core.wire.websocket import WebSocket
from ..rollout.policies import PolicySource, patiently

_NAMES = {UNNAMED: "observation/state"}
_MAX_REPLY_BYTES = 2**27


@dataclass(frozen=True, kw_only=True)
class OpenpiEndpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)
    tls_ca: Path | None = None
    timeout_s: float = 60.0
    reconnect_s: float = 10.0
    nested: bool = False
    """Send "a/b" as a map within a map, rather than as one key."""


class OpenpiModel(RuntimeModel):
    """The wire has one row a message and no episodes. So each episode gets a connection of its own,
    which keeps it apart even on a server that has state for each.
    """

    def __init__(self, endpoint: OpenpiEndpoint, spaces: Spaces) -> None:
        self._endpoint, findings = endpoint, {"source": endpoint.url}
        self.spec = ModelSpec(stateful=False, seeded=False, reproducible=False, findings=findings)
        self._frame_axes = next((len(s.shape) for s in (spaces.actions or {}).values()), 1)
        self._sockets: dict[bytes, WebSocket] = {}
        self._tls = None
        if endpoint.url.startswith("wss:"):
            try:
                self._tls = ssl.create_default_context(cafile=endpoint.tls_ca)
            except OSError as error:
                raise InvalidInputError(f"{endpoint.tls_ca} can't be read: {error}") from None

    async def predict(self, request: PredictRequest) -> Prediction:
        request, start = check_request(request, self.spec), time.perf_counter()
        faults = nan_faults(request)
        rows = sorted({*range(len(request))} - {fault.row for fault in faults})
        chunks = await asyncio.gather(
            *(self._infer(request, r) for r in rows), return_exceptions=True
        )
        parts: list[tuple[Array, Prediction]] = []
        for row, chunk in zip(rows, chunks, strict=True):
            if isinstance(chunk, BackendFailedError | BrokenReplyError | EpisodeLostError):
                faults.append(RowFault(row, chunk))
            elif isinstance(chunk, BaseException):
                raise chunk
            else:
                parts.append((np.arange(len(request)) == row, Prediction({UNNAMED: chunk[None]})))
        return stitch(parts, faults)._replace(timing=Timing(0, 0, time.perf_counter() - start, 1))

    async def reset_adapter(self, episodes: Array) -> None:
        for episode in episodes.tolist():
            if (socket := self._sockets.pop(episode, None)) is not None:
                socket.close()

    async def release_adapter(self, timeout_s: float) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()

    async def connect(self) -> WebSocket:
        """A connection that has had the server's metadata."""
        url, key = self._endpoint.url, self._endpoint.api_key
        socket = WebSocket(max_bytes=_MAX_REPLY_BYTES)
        try:
            async with asyncio.timeout(self._endpoint.timeout_s):
                _, listener = await picows.ws_connect(
                    lambda: socket,
                    url,
                    ssl_context=self._tls,
                    extra_headers={"Authorization": f"Api-Key {key}"} if key else None,
                    websocket_handshake_timeout=None,  # openpi's server infers on its event loop.
                    max_frame_size=_MAX_REPLY_BYTES,
                    max_redirects=0,
                )
                if listener is not socket:  # It is None if the peer hung up on the handshake.
                    raise ConnectionResetError("it doesn't speak WebSocket")
                try:
                    await socket.receive()
                except BaseException:
                    socket.close()
                    raise
        except TimeoutError:
            raise UnreachableError(
                f"{url} sent no greeting in time, as openpi's server does"
            ) from None
        except (OSError, ValueError, picows.WSError) as error:
            if getattr(getattr(error, "response", None), "status", None) in (401, 403):
                raise UnauthenticatedError(f"{url} needs a valid API key") from None
            raise UnreachableError(f"no openpi server answers at {url}: {error!r}") from None
        return socket

    async def _infer(self, request: PredictRequest, row: int) -> Array:
        message, episode = self._message(request, row), request.episodes[row].tobytes()
        if episode in self._sockets and self._sockets[episode].closed and request.steps[row]:
            raise EpisodeLostError(
                f"the connection to {self._endpoint.url} closed, and any state went with it"
            )
        socket = self._sockets.pop(episode, None)
        socket = await self.connect() if socket is None or socket.closed else socket
        try:
            async with asyncio.timeout(self._endpoint.timeout_s):
                socket.send(message)
                reply = await socket.receive()
        except BaseException as error:
            socket.close()  # Or its late reply would be taken for the next.
            if isinstance(error, TimeoutError):
                raise DeadlineExceededError(f"{self._endpoint.url} didn't answer in time") from None
            raise
        finally:
            self._sockets[episode] = socket
        if reply is None:
            raise UnreachableError(f"{self._endpoint.url} closed the connection")
        if isinstance(reply, str):
            socket.close()
            raise BackendFailedError(
                "the server failed: " + reply.strip().rpartition("\n")[2][:1000]
            )
        return self._chunk(reply)

    def _message(self, request: PredictRequest, row: int) -> bytes:
        leaves = {
            key: values[row].decode() if values.dtype == BYTES else values[row]
            for key, values in renamed(request.observations, _NAMES).items()
        }
        return pack_openpi(nest(leaves) if self._endpoint.nested else leaves)

    def _chunk(self, data: bytes) -> Array:
        try:
            reply = unpack(data)
        except MotorpoolError as error:
            raise BrokenReplyError(f"in the server's reply, {error}") from None
        actions = reply.get("actions", reply.get("action"))
        if not isinstance(actions, np.ndarray | np.generic):
            raise BrokenReplyError(f"expected an array of 'actions', got the keys {listed(reply)}")
        return (
            np.asarray(actions)[None] if actions.ndim <= self._frame_axes else np.asarray(actions)
        )


@dataclass
class Hosted(PolicySource):
    name: str
    endpoint: OpenpiEndpoint

    async def open(
        self, spaces: Spaces, playback: Playback, *, worker: int, patient: bool
    ) -> RuntimeModel:
        model = OpenpiModel(self.endpoint, spaces)
        (await patiently(model.connect, self.endpoint.reconnect_s * patient)).close()
        return MatchedModel(model, spaces, playback)
