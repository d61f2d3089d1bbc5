"""The HTTP front: health, the listing, metrics, and a JSON predict for curl."""

import base64
import math
import uuid
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import prometheus_client
from aiohttp import web

from ...core.errors import (
    ErrorKind,
    InvalidInputError,
    MotorpoolError,
    OverloadedError,
    TooLargeError,
    kind_of,
)
from ...core.ids import EPISODE_ID, new_episode_ids
from ...core.model import as_error
from ...core.nesting import nest, to_tensors
from ...core.rows import PredictRequest
from ...core.specs import Array, Playback, Terms
from ...core.summary import summarize
from ..dispatch import Dispatch
from ..routes import Route
from ..security import Address, Security, cant_listen

STATUS = {
    ErrorKind.INVALID_INPUT: 422,
    ErrorKind.UNSUPPORTED: 422,
    ErrorKind.UNKNOWN_MODEL: 404,
    ErrorKind.EPISODE_LOST: 409,
    ErrorKind.ROUTE_LOST: 409,
    ErrorKind.UNAUTHENTICATED: 401,
    ErrorKind.TOO_LARGE: 413,
    ErrorKind.OVERLOADED: 529,
    ErrorKind.DEADLINE_EXCEEDED: 504,
    ErrorKind.BROKEN_REPLY: 500,
    ErrorKind.BACKEND_FAILED: 500,
}
MAX_BODY_BYTES = 2**22
"""JSON is parsed on the event loop, and grows tenfold. Large observations belong on gRPC."""

_OPEN_PATHS = ("/health", "/ready")
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_Whole = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]


class _Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _Resolve(_Body):
    model: str | None = None


class _Predict(_Body):
    observation: Any
    model: str | None = None
    route_id: str | None = None
    episode_id: uuid.UUID | None = None
    step: _Whole | None = None
    seed: _Whole | None = None
    timeout_ms: Annotated[int, msgspec.Meta(gt=0, lt=2**32)] = 60_000


class _Reset(_Body):
    route_id: str
    episode_ids: list[uuid.UUID]


class _Release(_Body):
    route_id: str


_B = TypeVar("_B", bound=_Body)


class HttpFront:
    def __init__(self, dispatch: Dispatch, security: Security) -> None:
        self._dispatch, self._security = dispatch, security
        self._loopback_only = True

        @web.middleware
        async def guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        limit = min(MAX_BODY_BYTES, dispatch.limits.max_message_bytes)
        app = web.Application(middlewares=[guard], client_max_size=limit)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/ready", self._ready),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.post("/v1/resolve", self._resolve),
                web.post("/v1/predict", self._predict),
                web.post("/v1/reset", self._reset),
                web.post("/v1/release", self._release),
            ]
        )
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.1,
        )

    async def start(self, address: Address) -> Address:
        """Returns the address with the port that it got."""
        self._loopback_only = address.is_loopback()
        tls = self._security.tls and self._security.tls.context()
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, address.host, address.port, ssl_context=tls).start()
        except OSError as error:
            raise cant_listen(address, error) from None
        return Address(address.host, self._runner.addresses[0][1])

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            self._security.refuse_web_pages(request.headers, loopback=self._loopback_only)
            if request.path not in _OPEN_PATHS:
                self._security.authenticate(request.headers.get("Authorization"))
        except MotorpoolError as error:
            predicts = request.path == "/v1/predict"
            return _error_response(self._dispatch.refused(error) if predicts else error)
        try:
            return await handler(request)
        except web.HTTPException:
            raise
        except Exception as error:
            return _error_response(as_error(error))

    async def _health(self, request: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        ready = not self._dispatch.ledger.closed
        return _json({"ready": ready}, status=200 if ready else 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        body = prometheus_client.generate_latest(self._dispatch.metrics.registry)
        return web.Response(
            body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def _models(self, request: web.Request) -> web.Response:
        models = [
            {"alias": version.alias, **summarize(version.model.spec), "version": version.id}
            for version in self._dispatch.models.listing()
        ]
        return _json({"models": models})

    async def _resolve(self, request: web.Request) -> web.Response:
        body = await _read(request, _Resolve)
        route = self._open(body.model, request)
        return _json({"route_id": route.id, "model": route.alias})

    def _open(self, alias: str | None, request: web.Request) -> Route:
        terms = Terms(playback=Playback(horizon=1))
        return self._dispatch.resolve(alias, terms, f"HTTP {request.remote}")

    async def _reset(self, request: web.Request) -> web.Response:
        body = await _read(request, _Reset)
        await self._dispatch.reset(body.route_id, _episodes(body.episode_ids))
        return _json({})

    async def _release(self, request: web.Request) -> web.Response:
        await self._dispatch.release((await _read(request, _Release)).route_id)
        return _json({})

    async def _predict(self, request: web.Request) -> web.Response:
        """Without a route, this is an episode of one step on a route of its own."""
        own_route = None
        try:
            try:
                body = await _read(request, _Predict)
                if (route_id := body.route_id) is None:
                    route_id = own_route = self._open(body.model, request).id
                row = self._row(route_id, body)
            except MotorpoolError as error:
                raise self._dispatch.refused(error) from None
            prediction = await self._dispatch.predict(route_id, row, body.timeout_ms / 1000)
        finally:
            if own_route is not None:
                await self._dispatch.release(own_route)
        if prediction.faults:
            raise prediction.faults[0].error
        chunks = {key: values[0].tolist() for key, values in prediction.actions.items()}
        return _json(
            {
                "action": nest({key: chunk[0] for key, chunk in chunks.items()}),
                **({"chunk": nest(chunks)} if prediction.usage.frames > 1 else {}),
                "version": prediction.versions[0],
                "usage": prediction.usage._asdict(),
                "timing": prediction.timing._asdict(),
            }
        )

    def _row(self, route_id: str, body: _Predict) -> PredictRequest:
        spec = self._dispatch.ledger.route(route_id).spec
        if body.route_id is not None and None in (body.episode_id, body.step):
            raise InvalidInputError("with a route_id, episode_id and step are needed too")
        if body.route_id is None and spec.stateful and body.step != 0:
            raise InvalidInputError(
                "this model keeps state for each episode. Get a route_id from /v1/resolve and send "
                'it with episode_id and step; or send "step": 0 for a first step alone'
            )
        try:
            observations = to_tensors(_with_files(body.observation), spec, add_row_axis=True)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"observation: {error}") from None
        return PredictRequest(
            new_episode_ids(1) if body.episode_id is None else _episodes([body.episode_id]),
            np.array([body.step or 0]),
            observations,
            None if body.seed is None else np.array([body.seed], np.uint64),
        )


def _with_files(value: Any) -> Any:
    """Turns each {"base64": ...} into the bytes that it holds."""
    if not isinstance(value, dict):
        return value
    if value.keys() == {"base64"}:
        return base64.b64decode(value["base64"], validate=True)
    return {key: _with_files(item) for key, item in value.items()}


def _episodes(ids: list[uuid.UUID]) -> Array:
    return np.frombuffer(b"".join(episode.bytes for episode in ids), EPISODE_ID)


async def _read(request: web.Request, kind: type[_B]) -> _B:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except web.HTTPRequestEntityTooLarge:
        limit = request.client_max_size
        raise TooLargeError(f"an HTTP body may have {limit:,} bytes; gRPC takes more") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the JSON body: {error}") from None


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, content_type="application/json"
    )


def _error_response(error: MotorpoolError) -> web.Response:
    kind = kind_of(error)
    message = str(error).encode(errors="replace").decode()[:4000]
    details: dict[str, Any] = {"kind": kind.name.lower(), "message": message}
    headers = {"WWW-Authenticate": "Bearer"} if kind is ErrorKind.UNAUTHENTICATED else {}
    if isinstance(error, OverloadedError):
        details["retry_after_ms"] = error.retry_after_ms
        headers["Retry-After"] = str(math.ceil(error.retry_after_ms / 1000))
    response = _json({"error": details}, STATUS[kind])
    response.headers.update(headers)
    return response
