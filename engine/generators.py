"""The random generators that a Python model may draw from, so that a probe can repeat its draws."""

import functools
import gc
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

_MAX_OBJECTS = 20_000


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Generators:
    """The global generators of Python, NumPy and PyTorch, and any that the model refers to."""

    def __init__(self, model: object) -> None:
        found = [
            _Generator(random.getstate, random.setstate),
            _Generator(np.random.get_state, np.random.set_state),
        ]
        held = [*_reachable(model)]
        if (torch := sys.modules.get("torch")) is not None:
            held += [torch.default_generator, *torch.cuda.default_generators]
        self._generators = [*found, *filter(None, map(_as_generator, held))]
        self._states = [generator.get_state() for generator in self._generators]
        self._saved = [*map(_comparable, self._states)]

    def rewind(self) -> bool:
        """Restores each generator's first state, and says whether any had been drawn from."""
        drawn = False
        for generator, state, saved in zip(
            self._generators, self._states, self._saved, strict=True
        ):
            if _comparable(generator.get_state()) != saved:
                generator.set_state(state)
                drawn = True
        return drawn


def _as_generator(item: Any) -> _Generator | None:
    kind = type(item)  # `isinstance` could run a proxy's own code.
    if issubclass(kind, np.random.Generator):
        bits = item.bit_generator
        return _Generator(lambda: bits.state, functools.partial(setattr, bits, "state"))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Generator(item.getstate, item.setstate)
    if kind is np.random.RandomState or kind is getattr(sys.modules.get("torch"), "Generator", 0):
        return _Generator(item.get_state, item.set_state)
    return None


def _comparable(state: Any) -> bytes:
    return state.numpy().tobytes() if hasattr(state, "numpy") else pickle.dumps(state)


def _reachable(root: object) -> Iterator[object]:
    """The objects that `root` refers to, nearest first. Modules and classes are skipped, since they
    lead to everything.
    """
    seen, waiting = {id(root)}, deque([root, type(root).__call__])
    while waiting and len(seen) < _MAX_OBJECTS:
        yield (item := waiting.popleft())
        for other in _referents(item):
            if id(other) not in seen and not issubclass(type(other), ModuleType | type | str):
                seen.add(id(other))
                waiting.append(other)
    yield from waiting


def _referents(item: Any) -> list[object]:
    if type(item) is not FunctionType:
        return gc.get_referents(item)[:_MAX_OBJECTS]
    named = [item.__globals__.get(name) for name in _names(item.__code__)]
    return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__, *named]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
