"""The served models, by alias. It holds loaded models only: loading and checking come first."""

import re
import threading
from dataclasses import dataclass
from functools import partial

import uuid6

from ..core.errors import InvalidInputError, UnknownModelError, listed, nearest
from ..core.model import RuntimeModel
from ..core.text import TextModel
from .batcher import Batcher
from .limits import Limits
from .metrics import Metrics

ALIAS = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True, eq=False)
class Entry:
    alias: str
    version: str
    """The policy's hash or, if it has none, an id of this load."""
    model: Batcher
    backend: RuntimeModel
    """What the batcher stands before."""


class Registry:
    """Any thread may call any method. Whoever holds an entry can still use it after its removal."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits, self._metrics = limits, metrics
        self._lock = threading.Lock()
        self._entries: dict[str, Entry] = {}  # Replaced whole, so that readers need no lock.

    def register(self, alias: str, model: RuntimeModel) -> Entry:
        """Serves the model under the alias, in place of any other."""
        with self._lock:
            return self._add(alias, model)

    def register_if_absent(self, alias: str, model: RuntimeModel) -> Entry | None:
        """None, with nothing changed, if the alias is in use."""
        with self._lock:
            return None if alias in self._entries else self._add(alias, model)

    def unregister(self, alias: str) -> Entry:
        with self._lock:
            entry = self.get(alias)
            self._entries = {name: kept for name, kept in self._entries.items() if name != alias}
            return entry

    def get(self, alias: str) -> Entry:
        entries = self._entries
        if alias not in entries:
            raise UnknownModelError(f"no model {alias[:80]!r} is served: {nearest(alias, entries)}")
        return entries[alias]

    def find(self, alias: str | None) -> Entry:
        """As `get`, but where one model is served it needs no alias."""
        if alias:
            return self.get(alias)
        if len(entries := self.entries()) != 1:
            aliases = listed(entry.alias for entry in entries)
            raise UnknownModelError(f"say which model to use. The served models are: {aliases}")
        return entries[0]

    def entries(self) -> list[Entry]:
        """Sorted by alias."""
        return sorted(self._entries.values(), key=lambda entry: entry.alias)

    def _add(self, alias: str, model: RuntimeModel) -> Entry:
        check_alias(alias)
        version = model.spec.version or f"load-{uuid6.uuid7().hex[-12:]}"
        metrics = self._metrics.model(alias)
        if isinstance(model, TextModel):
            model.observe_tokenizer(*(partial(metrics.count_lookup, r) for r in ("hit", "miss")))
        entry = Entry(alias, version, Batcher(model, self._limits, metrics), model)
        self._entries = {**self._entries, alias: entry}
        return entry


def check_alias(alias: str) -> None:
    if not ALIAS.fullmatch(alias):
        raise InvalidInputError(
            f"an alias is up to 64 letters, digits, '_', '.' and '-', not {alias[:80]!r}"
        )
