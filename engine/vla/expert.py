"""The head that denoises its actions while it attends to the prompt's cells, as SmolVLA's does."""

from collections.abc import Sequence

import numpy as np

from ...core.specs import Array, Tensors
from ..denoiser import NOISE, Denoiser
from ..kv import KvCore
from ..text.kv_engine import KvTokenEngine
from .forward import Head, Preview

_MAX_ROWS = 16


class ExpertHead(Head):
    decode_cells = 0

    def __init__(self, denoiser: Denoiser, core: KvCore) -> None:
        self._denoiser, self._core = denoiser, core
        self.shape, self.inputs = denoiser.shape, {NOISE: denoiser.noise}

    def chunk(self, engine: KvTokenEngine, inputs: Tensors, preview: Preview) -> tuple[Array, int]:
        row = engine.sequence.cells, inputs[NOISE]
        return self._core.batched(self._denoise, row, max_rows=_MAX_ROWS), 0

    def _denoise(self, rows: Sequence[tuple[Array, Array]]) -> list[Array]:
        padded = self._denoiser.buckets.pad(np.arange(len(rows)))
        tables, noise = zip(*(rows[row] for row in padded), strict=True)
        chunks = self._denoiser.sample(self._core.decoder.read(tables), np.stack(noise))
        return [*chunks[: len(rows)]]
