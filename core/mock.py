"""A model with no weights, for testing clients, servers and rollouts."""

import math
import zlib

import numpy as np

from .checks import check_request, nan_faults
from .episodes import EpisodeTable, RowsRefusedError, StateStore
from .hashing import mix, uniforms
from .model import RuntimeModel
from .rows import Prediction, PredictRequest, marked, stitch
from .specs import BYTES, UNNAMED, Array, ModelSpec, Spaces, Specs, Tensors, TensorSpec

_DEFAULT_ACTIONS = {UNNAMED: TensorSpec((4,), np.dtype(np.float32))}


class MockModel(RuntimeModel):
    """Acts on a hash of every observation that it has had from the episode.

    So a swapped row, a lost step or leaked state changes all later actions. It takes any
    observation, and answers in the env's action space, or with four numbers from -1 to 1.
    """

    def __init__(self, *, actions: Specs | None = None, chunk: int = 1) -> None:
        self._actions = actions or _DEFAULT_ACTIONS
        self._chunk = chunk
        self._episodes = EpisodeTable(max_advance=chunk)
        self._digests = StateStore((), np.dtype(np.uint64))
        self.spec = ModelSpec(
            actions=self._actions,
            chunk=chunk,
            continuous=all(action.dtype.kind == "f" for action in self._actions.values()),
            seeded=False,
            version="mock",
            findings={"source": "mock"},
        )

    def for_spaces(self, spaces: Spaces) -> RuntimeModel:
        if spaces.actions is None:
            return self
        return MockModel(actions=spaces.actions, chunk=self._chunk)

    async def predict(self, request: PredictRequest) -> Prediction:
        return self._answer(check_request(request, self.spec))

    async def reset_adapter(self, episodes: Array) -> None:
        self._episodes.drop(episodes)

    async def release_adapter(self, timeout_s: float) -> None:
        self._episodes.clear()

    def _answer(self, request: PredictRequest) -> Prediction:
        try:
            if faults := nan_faults(request):
                raise RowsRefusedError(faults)
            banks = self._episodes.admit(request)
        except RowsRefusedError as refused:
            rest = ~marked(len(request), refused.faults)
            parts = [(rest, self._answer(request.take(rest)))] if rest.any() else []
            return stitch(parts, refused.faults)
        digests = _absorb(self._digests.read(banks), request.observations)
        self._digests.write(banks, digests)
        self._episodes.settle(request, banks)
        actions = {key: _draw(digests, self._chunk, spec) for key, spec in self._actions.items()}
        return Prediction(actions)


def _absorb(digests: Array, observations: Tensors) -> Array:
    for _, values in sorted(observations.items()):
        if values.dtype == BYTES:
            words = np.array([[zlib.crc32(item)] for item in values], np.uint64)
        else:
            flat = values.reshape(len(values), values[0].size).astype(np.float32)
            words = flat.view(np.uint32).astype(np.uint64)
        places = np.arange(words.shape[1], dtype=np.uint64) << np.uint64(32)
        digests = mix(digests + mix(words + places).sum(axis=1))
    return mix(digests)


def _draw(digests: Array, chunk: int, spec: TensorSpec) -> Array:
    shape = (chunk, *(1 if size is None else size for size in spec.shape))
    unit = uniforms(digests, math.prod(shape)).reshape(len(digests), *shape)
    low, high = spec.bounds or (np.array(-1.0), np.array(1.0))
    low = np.where(np.isfinite(low), low, np.minimum(high - 2.0, -1.0))
    high = np.where(np.isfinite(high), high, low + 2.0)
    if spec.dtype.kind == "f":
        return (low + unit * (high - low)).astype(spec.dtype)
    return np.floor(low + unit * (high + 1.0 - low)).astype(spec.dtype)
