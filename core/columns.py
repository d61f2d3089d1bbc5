"""Requests as plain bytes. Those with one layout merge by joining them, column by column.

That costs far less than making arrays for each request and then concatenating those.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .errors import InvalidInputError
from .ids import EPISODE_ID
from .rows import History, PredictRequest
from .specs import Array, Tensors

MAX_BYTES = 2**21
"""Of a request that is packed. Above it, the copy costs more than packing saves."""
_MAX_KEY_LENGTH = 512
"""Layouts are kept, so their keys must be small too."""

_Key: TypeAlias = int | str | tuple[str]
"""One of the numbers below, an observation's key, or that key in a tuple for its history."""
_Column: TypeAlias = tuple[_Key, np.dtype[Any], tuple[int, ...]]

_EPISODES, _STEPS, _SEEDS, _PLAYED, _COUNTS, _PAST_STEPS, _PAST_PLAYED = range(7)
_DTYPES: dict[_Key, np.dtype[Any]] = {_EPISODES: EPISODE_ID, _SEEDS: np.dtype(np.uint64)}


class Layout:
    """A request's keys, types and shapes. Requests that are alike get the same object."""

    def __init__(self, columns: Sequence[_Column]) -> None:
        self.sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in columns]
        """Of each column, in bytes. The episodes come first, and all are in the wire's order."""
        self.num_bytes = sum(self.sizes)
        self._columns = [(key, dtype, (-1, *shape[1:])) for key, dtype, shape in columns]

    def merge(self, requests: Sequence[Sequence[bytes]]) -> PredictRequest:
        """The rows of all, in order. Raises InvalidInputError if one would get another's."""
        arrays: dict[Any, Array] = {}
        for (key, dtype, shape), *parts in zip(self._columns, *requests, strict=True):
            values = np.frombuffer(b"".join(parts), dtype)
            arrays[key] = values if len(shape) == 1 else values.reshape(shape)
        take, history = arrays.pop, None
        if _COUNTS in arrays:
            past = {key[0]: take(key) for key in [*arrays] if isinstance(key, tuple)}
            history = History(take(_COUNTS), take(_PAST_STEPS), past, take(_PAST_PLAYED))
        if history is not None and len(requests) > 1:
            claimed = history.counts.reshape(len(requests), -1).sum(axis=1)
            if (claimed != len(history.steps) // len(requests)).any():
                raise InvalidInputError("history.counts: they must add up in each request")
        return PredictRequest(
            take(_EPISODES), take(_STEPS), arrays, take(_SEEDS, None), take(_PLAYED, None), history
        )


Packed: TypeAlias = tuple[Layout, Sequence[bytes]]
"""A request's layout, and its columns."""


def pack(request: PredictRequest, max_bytes: int = MAX_BYTES) -> Packed | None:
    """None for one that is large, has text or files, or whose columns don't line up."""
    arrays: list[tuple[Any, Array]] = [(_EPISODES, request.episodes), (_STEPS, request.steps)]
    arrays += request.observations.items()
    keys = "".join(request.observations)
    if request.seeds is not None:
        arrays.append((_SEEDS, request.seeds))
    if request.played is not None:
        arrays.append((_PLAYED, request.played))
    if (history := request.history) is not None:
        arrays += [(_COUNTS, history.counts), (_PAST_STEPS, history.steps)]
        arrays += [((key,), values) for key, values in history.observations.items()]
        arrays.append((_PAST_PLAYED, history.played))
        keys += "".join(history.observations)
    if len(keys) > _MAX_KEY_LENGTH:
        return None
    layout = _layout(*[(key, values.dtype, values.shape) for key, values in arrays])
    if layout is None or layout.num_bytes > max_bytes:
        return None
    return layout, [values.tobytes() for _, values in arrays]


class EpisodeRows:
    """Makes the one-row requests of an episode. While they keep their layout, it packs them without
    making them.
    """

    def __init__(self, episode: Array, seed: Array | None) -> None:
        self._episode, self._seed = episode, seed
        self.id, self._last = episode.tobytes(), [] if seed is None else [seed.tobytes()]
        self._form: list[_Column] = []
        self._layout: Layout | None = None

    def request(self, step: int, observations: Tensors) -> PredictRequest:
        return PredictRequest(self._episode, np.array([step], np.int64), observations, self._seed)

    def pack(self, step: int, observations: Tensors) -> Packed | None:
        if self._layout is not None:
            form: list[_Column] = []
            columns = [self.id, step.to_bytes(8, "little")]
            for key, values in observations.items():
                form.append((key, values.dtype, values.shape))
                columns.append(values.tobytes())
            if form == self._form:
                return self._layout, columns + self._last
        packed = pack(self.request(step, observations))
        self._form = [(key, values.dtype, values.shape) for key, values in observations.items()]
        self._layout = packed and packed[0]
        return packed


@functools.lru_cache(maxsize=1024)
def _layout(*columns: _Column) -> Layout | None:
    lengths = {key: shape[:1] for key, _, shape in columns}
    for key, dtype, shape in columns:
        is_past = isinstance(key, tuple) or key in (_PAST_STEPS, _PAST_PLAYED)
        if not shape or shape[:1] != lengths[_PAST_STEPS if is_past else _EPISODES]:
            return None
        if isinstance(key, int):
            if len(shape) != 1 or dtype != _DTYPES.get(key, np.int64):
                return None
        elif dtype.kind not in "biuf":
            return None
    layout = Layout(columns)
    return layout if all(layout.sizes) else None
