"""The forward pass of an ONNX graph on the CPU."""

import math
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ...adapters.bundle.manifest import Manifest
from ...core.episodes import Banks
from ...core.host.machine import usable_cpus
from ...core.rows import concatenate
from ...core.specs import Array, Tensors
from ..forward import Forward, Outputs, state_faults
from .devices import CPU, pass_threads
from .graph import Graph, walk
from .placement import Placement
from .preparation import Prepared, prepare
from .session import Session
from .state import HostPools

_MIN_THREAD_S = 0.0003  # Less work than this isn't worth waking a thread for.
_SLICE_ROWS = 256  # A small model's activations for this many rows stay in the cache.
_HEAVY_SLICE_ROWS = 32

_Outcome = tuple[Tensors, Array | None]


class OnnxForward(Forward):
    def __init__(self, graph: Graph, manifest: Manifest, options: frozenset[str]) -> None:
        prepared, self._session = prepare(graph, manifest, for_cpu=True)
        self.signature, self.reproducible = prepared.signature, prepared.reproducible
        self.batched, self.options = prepared.refusal is None, options & {"overlap"}
        self.findings = Placement(CPU).findings() | prepared.findings

        self._roles, self._ports = prepared.roles, prepared.inputs
        self._outputs, self._shapes = prepared.roles.outputs, prepared.chunk_shapes
        self._pools = HostPools(prepared.state) if prepared.state else None
        # A heavy graph's threads and slices don't depend on its speed.
        self._row_s = 0.0 if graph.is_heavy else _time_a_row(prepared, self._session)
        self._row_threads = 1 if graph.is_heavy else pass_threads()
        # A pass on every core would stall the event loop even from a thread, so it may be longer.
        self.max_inline_s = 0.004 if self._row_threads == usable_cpus() else 0.001
        if any(node.op_type in ("If", "Loop") for node in walk(graph.model.graph.node)):
            self.max_inline_s = 0.0  # Its time depends on its values.
        self._helpers = ThreadPoolExecutor(pass_threads(), thread_name_prefix="rows")
        tiny = self._row_s * _SLICE_ROWS < 2 * _MIN_THREAD_S  # A slice's overhead would show.
        # Stateful slices are longer, since each gives up the GIL several times to copy state.
        longer = 4 if prepared.state else 2 if tiny else 1
        self._slice_rows = _HEAVY_SLICE_ROWS if graph.is_heavy else _SLICE_ROWS * longer
        if not self.batched:
            self._slice_rows = 1

    def run(self, inputs: Tensors, banks: Banks | None) -> Outputs:
        num_rows = len(inputs[self._ports[0].name])
        if self._pools is not None and banks is not None:
            self._pools.reserve(banks.capacity)
        threads = min(self._row_threads, num_rows, int(num_rows * self._row_s / _MIN_THREAD_S)) or 1
        if threads == 1 and num_rows <= self._slice_rows:
            outputs, bad_state = self._run_slice(inputs, banks, slice(None))
        else:
            outcomes = self._run_slices(inputs, banks, num_rows, threads)
            outputs = concatenate([outputs for outputs, _ in outcomes])
            masks = [mask for _, mask in outcomes if mask is not None]
            bad_state = np.concatenate(masks) if masks else None
        return Outputs(outputs, state_faults(bad_state))

    def _run_slices(
        self, inputs: Tensors, banks: Banks | None, num_rows: int, threads: int
    ) -> list[_Outcome]:
        """Each thread takes the next slice when it is free, so a busy core holds nobody up."""
        size = math.ceil(num_rows / (threads * math.ceil(num_rows / threads / self._slice_rows)))
        starts = iter(range(0, num_rows, size))
        outcomes: dict[int, _Outcome] = {}

        def work() -> None:
            for start in starts:
                outcomes[start] = self._run_slice(inputs, banks, slice(start, start + size))

        helpers = [self._helpers.submit(work) for _ in range(threads - 1)]
        try:
            work()
        finally:
            begun = [helper for helper in helpers if not helper.cancel()]
            wait(begun)  # Even after a failure, since they write state.
        for helper in begun:
            helper.result()
        return [outcomes[start] for start in sorted(outcomes)]

    def _run_slice(self, inputs: Tensors, banks: Banks | None, rows: slice) -> _Outcome:
        feeds: dict[str, Any] = {p.name: p.from_rows(inputs[p.name][rows]) for p in self._ports}
        if self._pools is None or banks is None:
            values, bad_state = self._session.run(feeds, self._outputs), None
        else:
            values = self._session.run(feeds | self._pools.read(banks.read[rows]), self._outputs)
            state = {name: values[output] for name, output in self._roles.state.items()}
            bad_state = self._pools.write(banks.write[rows], state)
        actions = self._roles.actions.items()
        return {key: values[name].reshape(self._shapes[key]) for key, name in actions}, bad_state


def _time_a_row(prepared: Prepared, session: Session) -> float:
    """About how long one more row takes."""
    best_s = np.inf
    for num_rows in (1, 1, 32, 32) if prepared.refusal is None else (1, 1):
        inputs = prepared.probes.batch(prepared.ports, range(num_rows))
        start = time.perf_counter()
        session.run(inputs, prepared.roles.outputs)
        best_s = min(best_s, (time.perf_counter() - start) / num_rows)
        if best_s > 0.001 or best_s * num_rows > 0.003:
            break  # Slow enough that a closer figure would change nothing.
    return best_s
