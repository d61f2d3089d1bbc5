"""What every front calls. It knows nothing of any transport."""

import asyncio
import math
import time
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import structlog

from ..core.errors import MotorpoolError, RouteLostError, TooLargeError
from ..core.model import Result, RuntimeModel, unwrap
from ..core.rows import Prediction, PredictRequest
from ..core.specs import Array, Terms
from ..core.text import TextModel
from .batch import masked
from .ledger import Ended, Ledger, Staying, keys_of
from .limits import Limits
from .loop import Loop, answered
from .metrics import Metrics, outcome_of
from .models import Models, Version, check_alias
from .requests import Decoded, Request
from .routes import Binding, Objection, Route, bind
from .shares import shares

log = structlog.get_logger()

RELEASE_TIMEOUT_S = 1.0
_QUIET_S = 0.5


class Loaded(NamedTuple):
    version: Version
    finishing_episodes: int
    staying: Sequence[Staying]


class Dispatch:
    """For use on the event loop alone."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.metrics, self.models = limits, Metrics(), Models()
        self.ledger = ledger = Ledger(limits, lambda version: self._start(self._release(version)))
        self._loops: dict[Version, Loop] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._unmarked_at = -math.inf
        """When a client that marks no episodes last asked."""

        gauge, loops = self.metrics.gauge, self._loops.values()
        waiting = "Rows accepted and not yet answered"
        gauge("queue_rows", waiting, lambda: sum(loop.intake.num_rows for loop in loops))
        gauge("live_episodes", "Episodes begun and not ended", lambda: ledger.num_episodes)
        gauge("state_bytes", "The size of their state", lambda: ledger.state_bytes)
        gauge("routes", "Open routes", lambda: len(ledger.routes))

    def serve(self, alias: str, model: RuntimeModel) -> Loaded:
        """In place of any other model. Running episodes finish on their version."""
        check_alias(alias)
        old, metrics = self.models.by_alias.get(alias), self.metrics.model(alias)
        if isinstance(model, TextModel):
            model.observe_tokenizer(*(partial(metrics.count_lookup, r) for r in ("hit", "miss")))
        version = self.models.add(alias, model, metrics)
        self._loops[version] = Loop(version, self.ledger, self.limits)
        staying = self.ledger.follow(version)
        if old is not None:
            self.ledger.hold(old, -1)
        finishing = sum(len(route.episodes) for route in self.ledger.routes_to(alias))
        return Loaded(version, finishing, staying)

    async def unload(self, alias: str) -> None:
        """Its episodes end, after the requests already accepted."""
        version = self.models.by_alias.pop(self.models.find(alias).alias)
        others = self._chores.copy()
        for route in self.ledger.routes_to(version.alias):
            self._drop(route, self.ledger.cut_off(route))
        self.ledger.hold(version, -1)
        if own := self._chores - others:
            await asyncio.wait(own)

    def resolve(
        self,
        alias: str | None,
        terms: Terms,
        client: str,
        *,
        objection: Objection | None = None,
        earlier_versions: Iterable[str] = (),
    ) -> Route:
        binding = bind(self.models.find(alias), terms)
        self.ledger.add(route := Route(binding, terms, client, objection, earlier_versions))
        return route

    def binding(self, route: Route) -> Binding:
        """Where its new episodes begin."""
        if route.binding is None:
            self.models.find(route.alias)
            raise RouteLostError(f"the model {route.alias!r} was unloaded; resolve again")
        return route.binding

    def submit(self, route_id: str, request: Request, *, unmarked: bool = False) -> None:
        """The way in for every predict. An `unmarked` one is no episode's, and leaves no trace."""
        try:
            request.route = route = self.ledger.route(route_id)
        except MotorpoolError as error:
            request.answer(self.refused(error))
            return
        try:
            if request.num_rows > (limit := self.limits.max_request_rows):
                raise TooLargeError(
                    f"the request has {request.num_rows:,} rows, but max-request-rows is {limit:,}"
                )
            binding = route.binding or self.binding(route)
            if unmarked and binding.spec.stateful:
                raise RouteLostError("another policy is now served here, and it keeps state")
            if unmarked:
                route.used, request.binding, self._unmarked_at = True, binding, request.arrived
            elif owners := self.ledger.admit(route, binding, request):
                for share in shares(request, owners):
                    self.submit(route_id, share)
                return
            self._loops[request.binding.version].submit(request)
            binding.version.metrics.requests += 1
        except MotorpoolError as error:
            if request.new:
                self.ledger.end(route, request.new)
            request.answer(self.refused(error, route.alias))

    async def predict(
        self,
        route_id: str,
        rows: PredictRequest,
        timeout_s: float | None,
        *,
        unmarked: bool = False,
    ) -> Prediction:
        """`submit`, for a front that has a task to wait in. Raises MotorpoolError alone."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        request = Decoded(rows, timeout_s, partial(resolve, result))
        self.submit(route_id, request, unmarked=unmarked)
        try:
            return unwrap(await result)
        finally:
            request.cancel()
            del result, request  # With an error's traceback, they would make a cycle.

    def refused(self, error: MotorpoolError, alias: str = "") -> MotorpoolError:
        """Counts a request that reached no model's intake, and hands the error back."""
        metrics = self.metrics.model(alias)
        metrics.requests += 1
        metrics.count_response(outcome_of(error), 0.0)
        return error.with_traceback(None)

    def reset(self, route_id: str, episodes: Array) -> asyncio.Future[None]:
        """The future is done once their state has been dropped."""
        route = self.ledger.route(route_id)
        route.used = True
        return asyncio.shield(self._drop(route, self.ledger.end(route, episodes.tolist())))

    async def release(self, route_id: str) -> None:
        if (route := self.ledger.routes.get(route_id)) is not None:
            dropping = self._drop(route, self.ledger.remove(route))
            await asyncio.wait([dropping], timeout=RELEASE_TIMEOUT_S)

    def expire_idle(self) -> None:
        """Drops the routes and episodes that have gone unused since the last call."""
        for route in [*self.ledger.routes.values()]:
            if ended := self.ledger.sweep(route):
                self._drop(route, ended)

    async def drain(self) -> None:
        """Returns when the running episodes have ended or gone quiet."""
        seen, asked_at = 0, time.monotonic()
        while True:
            requests, responses = self.metrics.totals()
            if requests > responses or requests != seen:
                seen, asked_at = requests, time.monotonic()
            active_at = asked_at if self.ledger.num_episodes else self._unmarked_at
            if requests == responses and time.monotonic() - active_at > _QUIET_S:
                return
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """Releases every model, or gives up on one that is still in a pass."""
        for route in [*self.ledger.routes.values()]:
            self.ledger.remove(route)
        while self.models.by_alias:
            self.ledger.hold(self.models.by_alias.popitem()[1], -1)
        if self._chores:
            await asyncio.wait(self._chores, timeout=2 * RELEASE_TIMEOUT_S)

    def _drop(self, route: Route, ended: Ended) -> asyncio.Task[None]:
        """Has the models drop their state, once no accepted request can still make some."""
        gone = {key for keys in ended.values() for key in keys}
        earlier = [r for r in route.pending if not gone.isdisjoint(keys_of(r.episodes))]

        async def drop() -> None:
            await answered(earlier)
            for binding, keys in ended.items():
                if not binding.version.holders:
                    continue  # It is being released whole.
                mask = route.mask if binding.spec.stateful else bytes(16)
                await binding.matched.reset_adapter(masked(b"".join(keys), mask * len(keys)))

        return self._start(drop())

    async def _release(self, version: Version) -> None:
        intake = self._loops[version].intake
        await answered([*intake.pending])
        intake.close()
        del self._loops[version]
        async with asyncio.timeout(RELEASE_TIMEOUT_S):
            await version.model.release_adapter(RELEASE_TIMEOUT_S)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A chore goes on even if whoever asked for it stops waiting."""

        async def chore() -> None:
            try:
                await work
            except Exception as error:
                log.warning("a model didn't let go of its state", error=repr(error))

        self._chores.add(task := asyncio.create_task(chore()))
        task.add_done_callback(self._chores.discard)
        return task


def resolve(future: "asyncio.Future[Any]", value: object) -> None:
    if not future.done():
        future.set_result(value)
