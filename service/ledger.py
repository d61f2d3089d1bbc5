"""Who holds what: each route, each episode's version, and the limits on both."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..core.errors import OverloadedError, RouteLostError, TooLargeError
from ..core.ids import EPISODE_ID
from .limits import Limits
from .models import Version
from .requests import Request
from .routes import Binding, Route

_RETRY_AFTER_MS = 250

Ended: TypeAlias = dict[Binding, list[bytes]]
"""Episodes that the ledger no longer holds, and whose state their models should drop."""


class Staying(NamedTuple):
    """A route whose new episodes don't go on to a new version."""

    client: str
    version: str
    reason: str


class Ledger:
    """A new episode that doesn't fit is refused. A live one is never evicted for it."""

    def __init__(self, limits: Limits, on_unheld: Callable[[Version], object]) -> None:
        self._limits, self._on_unheld = limits, on_unheld
        self.routes: dict[str, Route] = {}
        self.num_episodes = self.state_bytes = 0
        self.closed = False
        """Set while the server drains."""

    def check_open(self) -> None:
        if self.closed:
            raise OverloadedError("the server is shutting down", _RETRY_AFTER_MS)

    def add(self, route: Route) -> None:
        self.check_open()
        if len(self.routes) >= (limit := self._limits.max_routes):
            raise OverloadedError(f"max-routes is {limit:,}, and all are open", 1000)
        assert route.binding is not None
        route.binding.version.holders += 1
        self.routes[route.id] = route

    def route(self, route_id: str) -> Route:
        if (route := self.routes.get(route_id)) is None:
            raise RouteLostError(
                "no such route: it was released or expired, or the server restarted. Resolve again"
            )
        return route

    def admit(self, route: Route, binding: Binding, request: Request) -> list[Binding | None]:
        """Finds the version of each of its episodes, and takes in the new ones on `binding`.

        Where the rows have one version, that is `request.binding`, and the result is empty.
        Otherwise nothing is taken in, and it has each row's binding, or None if that is lost.
        """
        route.used, request.binding = True, binding
        if request.episodes == route.latest:
            return []
        keys = keys_of(request.episodes)
        owners = list(map(route.episodes.get, keys))
        found = set(owners)
        if None in found:
            if route.lost_versions - {binding.version.id}:
                # An unknown episode that is past step 0 may have begun on other weights.
                steps = zip(owners, request.rows().steps.tolist(), strict=False)
                owners[:] = [owner or (None if step else binding) for owner, step in steps]
                if None in owners:
                    return owners
            found = {*found, binding} - {None}
        if len(found) > 1:
            return [owner or binding for owner in owners]
        request.binding = (found.pop() if found else None) or binding
        if request.binding is binding:
            request.new = self.begin(route, binding, keys)
            route.latest = request.episodes
        route.idle.difference_update(keys if route.idle else ())
        return []

    def begin(self, route: Route, binding: Binding, keys: list[bytes]) -> set[bytes]:
        """Takes in those of the episodes that are new, and returns them."""
        if new := set(keys).difference(route.episodes):
            self._check_room(len(new), binding.spec.state_bytes)
            route.episodes.update(dict.fromkeys(new, binding))
            self._count(binding, len(new))
        return new

    def give_back(self, request: Request, keys: Iterable[bytes]) -> None:
        """Forgets those of its new episodes that it failed to begin, unless a repeat may yet."""
        if failed := set(request.new).intersection(keys):
            for other in request.route.pending - {request}:
                failed.difference_update(keys_of(other.episodes))
            self.end(request.route, failed)

    def end(self, route: Route, keys: Collection[bytes]) -> Ended:
        ended: Ended = {}
        for key in keys:
            if (binding := route.episodes.pop(key, None)) is not None:
                ended.setdefault(binding, []).append(key)
        route.latest = b""
        route.idle.difference_update(keys)
        for binding, own in ended.items():
            self._count(binding, -len(own))
        return ended

    def cut_off(self, route: Route) -> Ended:
        """Ends all its episodes, and leaves it on no version."""
        ended = self._lose(route, [*route.episodes])
        self._move(route, None)
        return ended

    def remove(self, route: Route) -> Ended:
        del self.routes[route.id]
        return self.cut_off(route)

    def sweep(self, route: Route) -> Ended:
        """Ends what has gone unused since the last sweep: some episodes, or the whole route."""
        if not route.used:
            return self.remove(route)
        ended = self._lose(route, [*route.idle])
        route.used, route.idle = False, set(route.episodes)
        return ended

    def follow(self, version: Version) -> Sequence[Staying]:
        """Starts the new episodes of its alias's routes on it, where they can be."""
        staying: list[Staying] = []
        for route in self.routes_to(version.alias):
            if isinstance(binding := route.binding_on(version), Binding):
                self._move(route, binding)
            else:
                on = "no version" if route.binding is None else route.binding.version.id
                staying.append(Staying(route.client, on, binding))
        return staying

    def routes_to(self, alias: str) -> list[Route]:
        return [route for route in self.routes.values() if route.alias == alias]

    def hold(self, version: Version, count: int) -> None:
        version.holders += count
        if not version.holders:
            self._on_unheld(version)

    def _lose(self, route: Route, keys: list[bytes]) -> Ended:
        ended = self.end(route, keys)
        route.lost_versions.update(binding.version.id for binding in ended)
        return ended

    def _move(self, route: Route, binding: Binding | None) -> None:
        old, route.binding, route.latest = route.binding, binding, b""
        if binding is not None:
            route.spec = binding.spec
            self.hold(binding.version, 1)
        if old is not None:
            self.hold(old.version, -1)

    def _count(self, binding: Binding, count: int) -> None:
        self.num_episodes += count
        self.state_bytes += count * binding.spec.state_bytes
        self.hold(binding.version, count)

    def _check_room(self, count: int, bytes_each: int) -> None:
        self.check_open()
        for name, held, wanted, limit in (
            ("max-episodes", self.num_episodes, count, self._limits.max_episodes),
            ("max-state-bytes", self.state_bytes, count * bytes_each, self._limits.max_state_bytes),
        ):
            if held + wanted > limit:
                why = f"{count:,} new episodes don't fit: {name} is {limit:,}, and {held:,} in use"
                raise (
                    TooLargeError(why) if wanted > limit else OverloadedError(why, _RETRY_AFTER_MS)
                )


def keys_of(episodes: bytes) -> list[bytes]:
    return np.frombuffer(episodes, EPISODE_ID).tolist()
