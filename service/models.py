"""The served models, by alias. It holds loaded models only: loading and checking come first."""

import re
from dataclasses import dataclass

import uuid6

from ..core.errors import InvalidInputError, UnknownModelError, listed, nearest
from ..core.model import RuntimeModel
from .metrics import ModelMetrics

ALIAS = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


@dataclass(eq=False, slots=True)
class Version:
    """One load of a model under an alias."""

    alias: str
    id: str
    """The policy's hash or, if it has none, an id of this load."""
    model: RuntimeModel
    metrics: ModelMetrics
    holders: int = 1
    """Its alias while it has one, and the routes and episodes on it. At 0 it is released."""


class Models:
    def __init__(self) -> None:
        self.by_alias: dict[str, Version] = {}

    def add(self, alias: str, model: RuntimeModel, metrics: ModelMetrics) -> Version:
        """In place of any other under that alias."""
        version_id = model.spec.version or f"load-{uuid6.uuid7().hex[-12:]}"
        version = self.by_alias[alias] = Version(alias, version_id, model, metrics)
        return version

    def find(self, alias: str | None) -> Version:
        """Where one model is served, it needs no alias."""
        served = self.by_alias
        if not alias and len(served) != 1:
            aliases = listed(sorted(served))
            raise UnknownModelError(f"say which model to use. The served models are: {aliases}")
        if alias and alias not in served:
            raise UnknownModelError(f"no model {alias[:80]!r} is served: {nearest(alias, served)}")
        return served[alias or next(iter(served))]

    def listing(self) -> list[Version]:
        return [version for _, version in sorted(self.by_alias.items())]


def check_alias(alias: str) -> None:
    if not ALIAS.fullmatch(alias):
        raise InvalidInputError(
            f"an alias is up to 64 letters, digits, '_', '.' and '-', not {alias[:80]!r}"
        )
