"""The one path that every front's requests take. It knows nothing of any transport."""

import asyncio
import secrets
import time

import structlog

from ..adapters.budget import EpisodeBudget
from ..core.errors import (
    MotorpoolError,
    OverloadedError,
    RouteLostError,
    TooLargeError,
)
from ..core.model import as_error
from ..core.rows import Prediction, PredictRequest, Timing, Usage
from ..core.specs import BYTES, Array, Playback, Spaces, Tensors
from .deadline import Deadlines
from .limits import Limits
from .metrics import CANCELLED, OK, Metrics, ModelMetrics, outcome_of
from .registry import Entry, Registry
from .routes import RELEASE_TIMEOUT_S, Follows, ServedRoute

log = structlog.get_logger()

_IMAGE_FILES = (b"\xff\xd8\xff", b"\x89PNG")
_QUIET_S = 0.5


class Dispatch:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.registry = Registry(limits, self.metrics)
        self._budget = EpisodeBudget(
            max_episodes=limits.max_episodes, max_bytes=limits.max_state_bytes
        )
        self.deadlines = Deadlines()
        self._routes: dict[str, ServedRoute] = {}
        self._in_flight = 0
        self._last_answer_at = 0.0

        gauge, entries = self.metrics.gauge, self.registry.entries
        gauge(
            "queue_rows",
            "Rows accepted and not yet answered",
            lambda: sum(e.model.pending_rows for e in entries()),
        )
        gauge("live_episodes", "Episodes begun and not ended", lambda: self._budget.num_episodes)
        gauge("state_bytes", "The size of their state", lambda: self._budget.num_bytes)
        gauge("routes", "Open routes", lambda: len(self._routes))

    @property
    def ready(self) -> bool:
        return not self._budget.closed

    def check_ready(self) -> None:
        if not self.ready:
            raise OverloadedError("the server is shutting down", 1000)

    def resolve(
        self,
        alias: str | None,
        spaces: Spaces,
        playback: Playback,
        *,
        follows: Follows = lambda old, new: True,
    ) -> tuple[str, ServedRoute]:
        """Opens a route, and gives its id, which is a secret."""
        self.check_ready()
        if len(self._routes) >= self.limits.max_routes:
            raise OverloadedError(
                f"max-routes is {self.limits.max_routes:,}, and all are open", 1000
            )
        route = ServedRoute(
            self.registry.find(alias), spaces, playback, self._budget, follows=follows
        )
        route_id = secrets.token_urlsafe(16)
        self._routes[route_id] = route
        return route_id, route

    def route(self, route_id: str) -> ServedRoute:
        route = self._routes.get(route_id)
        if route is None:
            raise RouteLostError(
                "no such route: it was released or expired, or the server restarted. Resolve again"
            )
        return route

    async def predict(
        self, route_id: str, request: PredictRequest, timeout_s: float | None
    ) -> Prediction:
        """Looks up the model, runs the request on its route, and accounts for the outcome.

        The route validates the request and checks the reply. Raises MotorpoolError alone.
        """
        try:
            route = self.route(route_id)
        except MotorpoolError as error:
            raise self.refused(error) from None
        metrics, num_rows = self.begin(route.alias), request.episodes.size
        outcome, start = CANCELLED, time.perf_counter()
        try:
            if num_rows > self.limits.max_request_rows:
                raise TooLargeError(
                    f"the request has {num_rows:,} rows, "
                    f"but max-request-rows is {self.limits.max_request_rows:,}"
                )
            with self.deadlines.after(timeout_s):
                prediction, versions = await route.predict(self.registry.get(route.alias), request)
            outcome = OK
        except Exception as cause:
            error = as_error(cause)
            outcome = outcome_of(error)
            raise error from None
        finally:
            end = time.perf_counter()
            self.end(metrics, outcome, end - start)

        self._last_answer_at = end
        actions, faults, timing, usage, _ = prediction
        if usage.input_tokens:
            metrics.count_tokens(usage)
        usage = _usage(request, actions, num_rows - len(faults), usage)
        metrics.rows[OK] += usage.rows
        for fault in faults:
            metrics.rows[outcome_of(fault.error)] += 1
        return Prediction(actions, faults, _timing(timing, end - start, num_rows), usage, versions)

    def begin(self, alias: str) -> ModelMetrics:
        """Counts a request in. `end` must follow."""
        metrics = self.metrics.model(alias)
        metrics.requests += 1
        self._in_flight += 1
        return metrics

    def end(self, metrics: ModelMetrics, outcome: str, elapsed_s: float) -> None:
        self._in_flight -= 1
        metrics.responses[outcome] += 1
        metrics.request_seconds.observe(elapsed_s)

    def refused(self, error: MotorpoolError) -> MotorpoolError:
        """Counts a predict that failed before its model was known, and hands the error back."""
        metrics = self.metrics.model("")
        metrics.requests += 1
        metrics.responses[outcome_of(error)] += 1
        return error

    async def reset(self, route_id: str, episodes: Array) -> None:
        # A client that stops waiting must not leave state behind.
        await asyncio.shield(self.route(route_id).reset(episodes))

    async def release(self, route_id: str) -> None:
        if (route := self._routes.pop(route_id, None)) is not None:
            await asyncio.shield(route.release())

    def replaced(self, entry: Entry) -> None:
        """Moves routes on now, so that an idle one doesn't keep the old version in memory."""
        for route in self._routes_to(entry.alias):
            route.follow(entry)

    async def unload(self, alias: str) -> None:
        await asyncio.shield(self._retire(self.registry.unregister(alias)))

    async def expire_idle(self) -> None:
        """Drops the routes and episodes that have gone unused since the last call."""
        for route_id, route in list(self._routes.items()):
            used, route.used = route.used, False
            try:
                await (route.expire_idle() if used else self.release(route_id))
            except Exception:
                log.exception("idle episodes couldn't be dropped", model=route.alias)

    async def drain(self) -> None:
        """Refuses new routes and episodes, and returns when the others have ended or gone quiet."""
        self._budget.closed = True
        while self._in_flight or (  # noqa: ASYNC110
            self._budget.num_episodes and time.perf_counter() - self._last_answer_at < _QUIET_S
        ):
            await asyncio.sleep(0.02)

    def _routes_to(self, alias: str) -> list[ServedRoute]:
        return [route for route in self._routes.values() if route.alias == alias]

    async def _retire(self, entry: Entry) -> None:
        await asyncio.gather(*(route.release() for route in self._routes_to(entry.alias)))
        try:
            await entry.model.release_adapter(RELEASE_TIMEOUT_S)
        except Exception as error:
            log.warning("an unloaded model wasn't released", model=entry.alias, error=repr(error))


def _usage(request: PredictRequest, actions: Tensors, rows: int, told: Usage) -> Usage:
    frames = text_bytes = 0
    for values in actions.values():
        frames = rows * values.shape[1]
    if told.input_tokens or told.output_tokens:
        return told._replace(rows=rows, frames=frames)
    for values in request.observations.values():
        if values.dtype is BYTES:
            text_bytes += sum(len(v) for v in values.flat if not v.startswith(_IMAGE_FILES))
    return Usage(rows, frames, (text_bytes + 3) // 4, 0, text_bytes > 0)


def _timing(told: Timing, elapsed_s: float, num_rows: int) -> Timing:
    _, adapt_s, forward_s, batch_rows = told
    if not batch_rows:  # The model keeps no times of its own.
        return Timing(0.0, 0.0, elapsed_s, num_rows)
    return Timing(max(elapsed_s - adapt_s - forward_s, 0.0), adapt_s, forward_s, batch_rows)
