"""The forward pass of an ONNX graph, on the CPU or on CUDA."""

import math
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

import numpy as np

from ...adapters.manifest import Manifest
from ...adapters.plan import Plan
from ...core.episodes import Cells
from ...core.machine import usable_cpus
from ...core.rows import concatenate, take
from ...core.specs import Array, Tensors
from ..forward import Forward, Outputs, state_faults
from ..loading import HEAVY_BYTES, DeviceChoice, parse_device
from .devices import CPU, choose_device, pass_threads
from .graph import Graph
from .preparation import Prepared, prepare
from .state import DevicePools, HostPools

if TYPE_CHECKING:
    from .staging import DevicePixels, PinnedBuffers

_MIN_THREAD_S = 0.0003  # Less work than this isn't worth waking a thread for.
_SLICE_ROWS = 256  # A small model's activations for this many rows stay in the cache.
_HEAVY_SLICE_ROWS = 32
_GPU_SLICE_ROWS, _HEAVY_GPU_SLICE_ROWS = 4096, 64

_Outcome = tuple[Tensors, Array | None]


class OnnxForward(Forward):
    def __init__(self, graph: Graph, manifest: Manifest, choice: DeviceChoice) -> None:
        device, heavy = choose_device(choice), graph.num_bytes >= HEAVY_BYTES
        threads = pass_threads()
        prepared = prepare(graph, manifest, device, threads=threads if heavy else 1)
        self.signature = prepared.signature
        self.batched = prepared.refusal is None
        self.reproducible = prepared.reproducible

        self._session, self._roles, self._row_s = prepared.session, prepared.roles, prepared.row_s
        self._ports = [port for port in prepared.ports if port.name not in self._roles.state]
        state = [port for port in prepared.ports if port.name in self._roles.state]
        self._shapes = {
            key: (-1, self.signature.chunk, *(size or 1 for size in spec.shape))
            for key, spec in self.signature.outputs.items()
        }

        _, options = parse_device(choice)
        self.options = options - {"graphs"} if heavy or not self.batched else options
        self.tolerance, self._device = 0.0 if device is CPU else device.tolerance, device
        on_cpu = device is CPU and not self.options & {"pinned", "graphs"}
        self._pools = None
        if state:
            self._pools = HostPools(state) if on_cpu else DevicePools(state, device)
        self._on_device = dict.fromkeys(() if on_cpu else self._roles.state.values())
        self._to_host = [name for name in self._roles.outputs if name not in self._on_device]
        self._row_threads = threads if on_cpu and not heavy else 1
        # A pass that is split over every core leaves the loop none to run on in any case.
        self.max_inline_s = 0.004 if self._row_threads == usable_cpus() else 0.001
        self._helpers = ThreadPoolExecutor(threads, thread_name_prefix="rows")
        tiny = self._row_s * _SLICE_ROWS < 2 * _MIN_THREAD_S  # A slice's overhead would show.
        # To move a slice's state, its thread gives up the GIL and waits for it several times.
        longer = 4 if state else 2 if tiny else 1
        self._slice_rows = _HEAVY_SLICE_ROWS if heavy else _SLICE_ROWS * longer
        if not on_cpu:
            self._slice_rows = _HEAVY_GPU_SLICE_ROWS if heavy else _GPU_SLICE_ROWS
        if not self.batched:
            self._slice_rows = 1
        self._pinned: PinnedBuffers | None = None
        self._pixels: dict[str, DevicePixels] = {}
        if self.options:
            self._take_options(graph, prepared, threads if heavy else 1)
        self.findings = {
            "device": device.name,
            "threads": threads if device is CPU else 1,
            "batched": self.batched,
            "batching": prepared.refusal or _proof_in_words(prepared.difference or 0.0),
            "action_outputs": [*self._roles.actions.values()],
            "state": self._roles.state,
            "notes": self._roles.notes,
        }

    def adopt(self, plan: Plan) -> None:
        for port in self._ports if "images" in self.options else ():
            if port.batch_axis == 0 and (table := plan.leave_as_pixels(port.name)) is not None:
                from .staging import DevicePixels

                self._pixels[port.name] = DevicePixels(table, port, self._device)
        if not self._pixels:
            self.options -= {"images"}

    def run(self, inputs: Tensors, cells: Cells | None) -> Outputs:
        num_rows = len(inputs[self._ports[0].name])
        if self._pools is not None and cells is not None:
            self._pools.reserve(cells.capacity)
        threads = min(self._row_threads, num_rows, int(num_rows * self._row_s / _MIN_THREAD_S)) or 1
        if threads == 1 and num_rows <= self._slice_rows:
            outputs, bad_state = self._run_slice(inputs, cells, slice(None))
        else:
            outcomes = self._run_slices(inputs, cells, num_rows, threads)
            outputs = concatenate([outputs for outputs, _ in outcomes])
            masks = [mask for _, mask in outcomes if mask is not None]
            bad_state = np.concatenate(masks) if masks else None
        return Outputs(outputs, state_faults(bad_state))

    def _take_options(self, graph: Graph, prepared: Prepared, threads: int) -> None:
        from .staging import PinnedBuffers
        from .tuning import SESSION_OPTIONS, tuned

        if "pinned" in self.options:
            self._pinned = PinnedBuffers(self._device)
        if self.options & SESSION_OPTIONS:
            self._session = tuned(
                graph,
                prepared,
                self._device,
                self.options,
                threads=threads,
                max_rows=self._slice_rows,
            )

    def _run_slices(
        self, inputs: Tensors, cells: Cells | None, num_rows: int, threads: int
    ) -> list[_Outcome]:
        """Each thread takes the next slice when it is free, so a busy core holds nobody up."""
        size = math.ceil(num_rows / (threads * math.ceil(num_rows / threads / self._slice_rows)))
        starts = iter(range(0, num_rows, size))
        outcomes: dict[int, _Outcome] = {}

        def work() -> None:
            for start in starts:
                outcomes[start] = self._run_slice(inputs, cells, slice(start, start + size))

        helpers = [self._helpers.submit(work) for _ in range(threads - 1)]
        try:
            work()
        finally:
            begun = [helper for helper in helpers if not helper.cancel()]
            wait(begun)  # Even after a failure, since they write state.
        for helper in begun:
            helper.result()
        return [outcomes[start] for start in sorted(outcomes)]

    def _run_slice(self, inputs: Tensors, cells: Cells | None, rows: slice) -> _Outcome:
        if "graphs" not in self.options:
            return self._run_rows(inputs, cells, rows)
        # A graph is captured for each size, so the last row is repeated up to a power of two.
        real = np.arange(len(inputs[self._ports[0].name]))[rows]
        padded = np.pad(real, (0, (1 << (len(real) - 1).bit_length()) - len(real)), "edge")
        outputs, bad_state = self._run_rows(inputs, cells, padded)
        kept = slice(len(real))
        return take(outputs, kept), None if bad_state is None else bad_state[kept]

    def _run_rows(self, inputs: Tensors, cells: Cells | None, rows: slice | Array) -> _Outcome:
        feeds: dict[str, Any] = {p.name: p.from_rows(inputs[p.name][rows]) for p in self._ports}
        if self._pinned is not None:
            feeds = {name: self._pinned.stage(name, values) for name, values in feeds.items()}
        for name, expand in self._pixels.items():
            feeds[name] = expand(feeds[name])
        if self._pools is None or cells is None:
            values, bad_state = self._session.run(feeds, self._to_host), None
        else:
            feeds |= self._pools.read(cells.read[rows])
            values = self._session.run(feeds, self._to_host, self._on_device)
            state = {name: values[output] for name, output in self._roles.state.items()}
            bad_state = self._pools.write(cells.write[rows], state)
        outputs: dict[str, Array] = {}
        for key, name in self._roles.actions.items():
            value = values[name].numpy().copy() if name in self._on_device else values[name]
            outputs[key] = value.reshape(self._shapes[key])
        return outputs, bad_state


def _proof_in_words(difference: float) -> str:
    if difference:
        return f"rows are within {difference:.1g} of single runs, as a share of the output's size"
    return "rows equal single runs bit for bit"
