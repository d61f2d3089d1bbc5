"""A prepared graph, loaded on a GPU. A step is one run, its recurrent state included."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import onnx_ir as ir

from ...core.episodes import Banks
from ...core.rows import concatenate, take
from ...core.specs import Tensors
from .buckets import Buckets
from .capture import CapturedSession
from .device_session import DeviceSession
from .device_state import READ, RESIDUE, WRITE, DevicePools, add_pools
from .devices import Device
from .graph import Graph, with_outputs
from .placement import check_agreement
from .preparation import Prepared
from .staging import DevicePixels, PinnedBuffers
from .tuning import tuned_device, tuned_model

_MAX_ROWS, _MAX_SLOW_ROWS = 4096, 64
_MAX_RUN_BYTES = 2**27
"""The limit on one run's inputs. WebGPU guarantees no larger buffer, and activations are many times
larger.
"""
_CAPTURED_POOL_BYTES = 2**25
"""The first size of the state pools. Growing moves them, which means capturing all graphs again."""


class DevicePass:
    def __init__(
        self,
        graph: Graph,
        prepared: Prepared,
        device: Device,
        options: Set[str],
        num_banks: int = 0,
    ) -> None:
        """Its pools have at least `num_banks`."""
        self._device, self._probes, self._roles = device, prepared.probes, prepared.roles
        self._path = graph.path
        self._ports, self._state = prepared.inputs, prepared.state
        self._actions = [*dict.fromkeys(self._roles.actions.values())]
        self._results = [*self._actions, *[RESIDUE] * bool(self._state)]
        slow = graph.is_heavy or device.is_software
        most = min(_MAX_ROWS, _MAX_SLOW_ROWS) if slow else _MAX_ROWS
        fitting = max(1, _MAX_RUN_BYTES // sum(port.num_bytes for port in prepared.ports))
        self._max_rows = min(most, fitting) if prepared.refusal is None else 1
        self._pinned = PinnedBuffers() if "pinned" in options else None
        self._is_captured = "graphs" in options
        self._buckets = Buckets.for_cudnn(device, self._max_rows, prepared.model.graph.node)
        self._trials = (self._probes.count, (self._probes.count + 1) // 2, 1)
        if self._is_captured:
            self._buckets = Buckets.up_to(self._max_rows)
            self._trials += self._buckets.sizes
            bank_bytes = sum(port.num_bytes for port in self._state)
            num_banks = max(num_banks, _CAPTURED_POOL_BYTES // max(bank_bytes, 1))

        model = with_outputs(prepared.model, self._roles.outputs)
        prepared.weights.put_back(model)
        self.session = DeviceSession(
            tuned_model(graph, model, options),
            tuned_device(device, options, self._ports, self._max_rows),
            untrusted=[port.name for port in prepared.ports],
            extend=self._add_pools,
            weight_files=graph.weight_files,
        )
        num_banks = max(num_banks, self._probes.count + sum(self._trials))
        self.pools = DevicePools(self._state, device, num_banks)
        self._run = self.session.run
        if self._is_captured:
            # These rows differ from `compare`'s, which would otherwise pass a replay that ignored
            # its inputs.
            probes = (self._probe(range(1, size + 1), 0) for size in self._buckets.sizes)
            examples = (self._feeds(self._columns(*probe)) for probe in probes)
            self._run = CapturedSession(
                self.session, examples, self._results, self.pools.outputs
            ).run

    def run(
        self, inputs: Tensors, banks: Banks | None, pixels: Mapping[str, DevicePixels]
    ) -> Tensors:
        """[rows, values] for each action's output, and for RESIDUE if there is state.

        The inputs that `pixels` names come as 8-bit pixels.
        """
        columns, parts = self._columns(inputs, banks), list[Tensors]()
        num_rows = len(columns[self._ports[0].name])
        for start in range(0, num_rows, self._max_rows):
            count = min(self._max_rows, num_rows - start)
            feeds = self._feeds(take(columns, slice(start, start + count)))
            feeds |= {name: expand(feeds[name]) for name, expand in pixels.items()}
            results, size = (
                self._run(feeds, self._results, self.pools.outputs),
                self._buckets.size(count),
            )
            parts.append({name: results[name].reshape(size, -1)[:count] for name in self._results})
        return concatenate(parts)

    def compare(self) -> float:
        """Serves the probes, in batches of several sizes and of each one that is captured.

        Returns the largest difference from the CPU, or raises PolicyError. It clears the pools.
        """
        count = self._probes.count
        given, _ = self._probes.stacked(range(count))
        self.pools.overwrite({p: given[p.name].reshape(count, *p.shape) for p in self._state})
        written, served = count, list[Tensors]()
        for size in self._trials:
            served.append(self.run(*self._probe(range(size), written), {}))
            written += size
        got = {name: values for name, values in concatenate(served).items() if name != RESIDUE}
        for port, pool in self.pools.download().items():
            got[self._roles.state[port.name]] = pool[count:written]
        self.pools.overwrite({})
        _, expected = self._probes.stacked([row for size in self._trials for row in range(size)])
        what = "with +graphs, the output" if self._is_captured else "the output"
        return max(
            check_agreement(
                self._device, f"{what} {name!r} of {self._path}", values, expected[name]
            )
            for name, values in got.items()
        )

    def _add_pools(self, model: ir.Model) -> None:
        if self._state:
            add_pools(model, self._state, self._roles.state, kept=self._actions)

    def _probe(self, rows: range, first_written: int) -> tuple[Tensors, Banks]:
        """A batch of probes. Probe i reads its state from bank i."""
        (given, _), size = self._probes.stacked(rows), len(rows)
        inputs = {p.name: given[p.name].reshape(size, *p.row_shape) for p in self._ports}
        read, write = np.array(rows) % self._probes.count, first_written + np.arange(size)
        return inputs, Banks(read, write, first_written + size)

    def _columns(self, inputs: Tensors, banks: Banks | None) -> Tensors:
        if not self._state or banks is None:
            return inputs
        return {**inputs, READ: banks.read, WRITE: banks.write[:, None]}

    def _feeds(self, columns: Tensors) -> dict[str, Any]:
        feeds = {name: self._buckets.pad(values) for name, values in columns.items()}
        feeds |= {port.name: port.from_rows(feeds[port.name]) for port in self._ports}
        if self._pinned is not None:
            feeds = {name: self._pinned.stage(name, values) for name, values in feeds.items()}
        return feeds | self.pools.inputs
