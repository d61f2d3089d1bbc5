"""A route: one client's terms with an alias. It can outlive the version that it was opened on."""

import pickle
import secrets
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from ..adapters.spaces.matched import MatchedModel
from ..core.errors import MotorpoolError
from ..core.specs import ModelSpec, Specs, Terms
from .models import Version

Objection: TypeAlias = Callable[[ModelSpec], str | None]
"""Why a client couldn't go on to a version with this spec, if it couldn't."""


class Binding:
    """A version, matched to some terms. Routes with equal terms share one, and so their rows are
    checked and clipped together.
    """

    def __init__(self, version: Version, terms: Terms) -> None:
        self.version = version
        self.matched = MatchedModel(version.model, terms.spaces, terms.playback)
        self.spec = self.matched.spec


_bindings = weakref.WeakValueDictionary[tuple[int, int, bytes], Binding]()


def bind(version: Version, terms: Terms) -> Binding:
    """Raises InvalidInputError or UnsupportedError if the model can't serve these terms."""
    # A Python model gets a new spec once it has been probed, which later routes should see.
    key = id(version), version.model.spec.awaits_probe, pickle.dumps((terms.spaces, terms.playback))
    return _bindings.get(key) or _bindings.setdefault(key, Binding(version, terms))


class Route:
    """A row of the ledger's table. Only the ledger changes it."""

    def __init__(
        self,
        binding: Binding,
        terms: Terms,
        client: str,
        objection: Objection | None,
        earlier_versions: Iterable[str],
    ) -> None:
        """Without an `objection` of its own, the client needs the spec that it has now."""
        self.id, self.alias, self.client = secrets.token_urlsafe(16), binding.version.alias, client
        self.mask = secrets.token_bytes(16)
        """A model sees episode ids XORed with this, so that no route can name another's."""
        self.binding: Binding | None = binding
        """Where new episodes begin. None after an unload, and once the route is closed."""
        self.spec = binding.spec
        self.episodes: dict[bytes, Binding] = {}
        self.latest = b""
        """The last request's ids, if all are on `binding`: clients mostly send the same again."""
        self.used = True
        self.idle: set[bytes] = set()
        """Whether it has had a request since the last sweep, and the episodes that haven't."""
        self.lost_versions = set(earlier_versions)
        """Those on which its episodes were ended without the client's asking."""
        self.pending: set[Any] = set()
        """Its requests that have yet to be answered."""
        self._terms, self._objection = terms, objection
        self._first = binding.version.id, _interface(binding)

    def binding_on(self, version: Version) -> Binding | str:
        """Where its new episodes would begin, or why they can't be on this version."""
        first_id, interface = self._first
        if self._terms.pin_version and version.id != first_id:
            return "it is pinned"
        try:
            binding = bind(version, self._terms)
        except MotorpoolError:
            return "the new version doesn't fit its env or its playback"
        if self._objection is not None:
            return self._objection(binding.spec) or binding
        return binding if _interface(binding) == interface else "it would need other requests"


def _interface(binding: Binding) -> object:
    """What a client relies on once it has resolved."""
    spec = binding.spec

    def layout(specs: Specs | None) -> object:
        return specs and {
            key: (s.shape, s.dtype, s.optional, s.history, s.image) for key, s in specs.items()
        }

    history = binding.matched.wants_history and (spec.history_rows or -1)
    flags = (spec.seeded, spec.reads_previous_action, spec.ensemble, history)
    return layout(spec.observations), layout(spec.actions), spec.chunk, spec.horizon, flags
