"""The forward pass of a policy on the KV core. Rows run side by side, and the core batches them."""

import abc
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from ...adapters.pipeline import Signature
from ...core.episodes import Banks
from ...core.errors import OverloadedError
from ...core.model import as_error
from ...core.rows import RowFault, Usage, total_tokens
from ...core.specs import UNNAMED, Array, Specs, Tensors, TensorSpec
from ..forward import Forward, Outputs
from ..kv import KvSequence, Segments
from ..kv.decoder import MAX_ROWS
from ..onnx.devices import CPU
from ..onnx.placement import Placement
from ..text.kv_engine import KvTokenEngine
from ..text.model import LanguageModel
from .prompt import Prompt

_NO_END = -1  # A head knows for itself when its output is complete.
_ROOM_TIMEOUT_S = 30.0
_ROOM_PAUSE_S = 0.02

Preview: TypeAlias = Callable[[Array], Array]
"""`Pipeline.preview` for one row: the actions for some [n, frames, size] outputs."""


class Head(abc.ABC):
    """Makes a chunk from a prompt that has been prefilled."""

    shape: tuple[int, int]
    """Frames, and the values in each."""
    inputs: Specs
    """What it reads besides the prompt."""
    decode_cells: int

    @abc.abstractmethod
    def chunk(self, engine: KvTokenEngine, inputs: Tensors, preview: Preview) -> tuple[Array, int]:
        """One row's chunk, and how many tokens it took. Many threads call this at once."""


class KvForward(Forward):
    """Prefills each row's whole prompt at every step, and the core skips the cached prefix.

    So an episode's cells are only a cache: holding them saves time, and losing them changes
    nothing.
    """

    batched = reproducible = True
    max_inline_s = 0.0

    def __init__(
        self, model: LanguageModel, prompt: Prompt, head: Head, placement: Placement
    ) -> None:
        """`placement` is that of the model and the head together."""
        self._model, self._prompt, self._head = model, prompt, head
        self.options = model.options
        self.tolerance = 0.0 if model.device is CPU else model.device.tolerance
        frames, size = head.shape
        self.signature = Signature(
            {**prompt.inputs, **head.inputs},
            {UNNAMED: TensorSpec((size,), np.dtype(np.float32))},
            frames,
        )
        declared = prompt.manifest
        sections = {
            name: getattr(declared, name) for name in ("context", "tokens", "guard", "denoiser")
        }
        described = {name: table.describe() for name, table in sections.items() if table}
        self.findings = {
            **model.spec.findings,
            **placement.findings(),
            "batched": True,
            "batching": "by the KV core",
            "declared": {
                "prompt": [segment.describe() for segment in declared.prompt],
                **described,
            },
        }
        self._holds = declared.context is not None and model.reuse
        self._held: dict[int, KvSequence] = {}  # By slot.
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_ROWS, thread_name_prefix="row")

    def run(
        self,
        inputs: Tensors,
        banks: Banks | None,
        preview: Callable[[int, Array], Array] = lambda row, chunks: chunks,
    ) -> Outputs:
        num_rows = len(next(iter(inputs.values())))
        chunks, usages = np.zeros((num_rows, *self._head.shape), np.float32), list[Usage]()

        def run_row(row: int) -> RowFault | None:
            own = {name: values[row, ...] for name, values in inputs.items()}
            slot = int(banks.write[row]) >> 1 if self._holds and banks is not None else None
            try:
                chunks[row], usage = self._chunk(own, slot, lambda some: preview(row, some))
            except Exception as error:
                return RowFault(row, as_error(error))
            usages.append(usage)
            return None

        faults = [run_row(0)] if num_rows == 1 else [*self._threads.map(run_row, range(num_rows))]
        return Outputs({UNNAMED: chunks}, [*filter(None, faults)], total_tokens(usages))

    def forget(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._hold(slot, None)

    def _chunk(self, inputs: Tensors, slot: int | None, preview: Preview) -> tuple[Array, Usage]:
        segments, head = self._prompt.segments(inputs), self._head
        engine = KvTokenEngine(
            self._model.core, _NO_END, decode_cells=head.decode_cells, reuse=self._model.reuse
        )
        with engine.sequence as sequence:
            self._prefill(engine, segments)
            if slot is not None:
                self._hold(slot, sequence.fork())
            chunk, num_tokens = head.chunk(engine, inputs, preview)
        return chunk, Usage(
            input_tokens=segments.num_cells,
            output_tokens=num_tokens,
            cached_tokens=sequence.cached_cells,
        )

    def _prefill(self, engine: KvTokenEngine, segments: Segments) -> None:
        """If the pool is full, this frees an episode's held cells, or waits for other rows."""
        deadline = time.monotonic() + _ROOM_TIMEOUT_S
        while True:
            try:
                engine.prefill_segments(segments)
                return
            except OverloadedError:
                with self._lock:
                    # Episodes step in turn, so the last to step is needed last.
                    newest = [*self._held][-1:]
                if not newest and time.monotonic() > deadline:
                    raise
                self.forget(newest)
                time.sleep(0 if newest else _ROOM_PAUSE_S)

    def _hold(self, slot: int, sequence: KvSequence | None) -> None:
        with self._lock:
            before = self._held.pop(slot, None)
            if sequence is not None:
                self._held[slot] = sequence
        if before is not None:
            before.close()
