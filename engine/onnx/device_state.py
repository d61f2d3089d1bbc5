"""Recurrent state in pools on the device, which the model's own graph reads and writes.

READ   int64[rows]         the bank with each row's state
WRITE  int64[rows, 1]      the bank for its new state
pool   [banks, *shape]     for each state input; it is bound as an output too
RESIDUE  float32[rows]     0 where all of a row's new state is finite
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...core.episodes import grown
from ...core.specs import Array
from ..device_lock import DEVICE_LOCK
from .devices import Device
from .editing import Editor
from .graph import Port

READ, WRITE, RESIDUE = "motorpool_read", "motorpool_write", "motorpool_residue"


class DevicePools:
    def __init__(self, ports: Sequence[Port], device: Device, num_banks: int) -> None:
        """One for each state input, full of zeros."""
        self._device, self._num_banks = device, num_banks
        self._pools = {port: device.upload(self._zeros(port)) for port in ports}
        self.inputs: dict[str, Any] = {_pool(port): pool for port, pool in self._pools.items()}
        self.outputs: dict[str, Any] = {f"{name}_out": pool for name, pool in self.inputs.items()}

    def lack(self, num_banks: int) -> bool:
        return bool(self._pools) and num_banks > self._num_banks

    def larger(self, num_banks: int) -> "DevicePools":
        pools = DevicePools([*self._pools], self._device, num_banks)
        pools.overwrite(self.download())
        return pools

    def download(self) -> dict[Port, Array]:
        return {port: self._device.download(pool) for port, pool in self._pools.items()}

    def overwrite(self, values: Mapping[Port, Array]) -> None:
        """Puts these in the first banks, and zeros in the rest. The pools keep their addresses."""
        for port, pool in self._pools.items():
            banks = grown(values[port], self._num_banks) if port in values else self._zeros(port)
            with DEVICE_LOCK.shared():
                pool.update_inplace(banks)

    def _zeros(self, port: Port) -> Array:
        return np.zeros((self._num_banks, *port.shape), port.dtype)


def add_pools(
    model: ir.Model, ports: Sequence[Port], state: Mapping[str, str], *, kept: Sequence[str]
) -> None:
    """Has the graph gather its state inputs from pools, and scatter their new values back.

    `state` has the output that feeds each input. Those that aren't in `kept` stop being outputs.
    """
    graph, editor = model.graph, Editor(model.graph, "state")
    inputs, outputs = ({v.name: v for v in values} for values in (graph.inputs, graph.outputs))
    read, write = (ir.val(name, ir.DataType.INT64) for name in (READ, WRITE))
    residues: list[ir.Value] = []
    for port in ports:
        old, new = inputs[port.name], outputs[state[port.name]]
        pool = ir.val(_pool(port), old.dtype, ir.Shape(["banks", *port.shape]))
        rows = editor.op("Gather", pool, read)
        laid = editor.reshape(rows, *port.for_rows(-1))
        new_rows = editor.reshape(new, -1, *port.shape)
        old.replace_all_uses_with(laid, replace_graph_outputs=True)
        graph.inputs.remove(old)
        graph.inputs.append(pool)
        graph.outputs.append(
            editor.op("ScatterND", pool, write, new_rows, output=f"{pool.name}_out")
        )
        # x - x is 0 for a finite x, and NaN for any other.
        flat = editor.op("Cast", editor.op("Flatten", new_rows), to=ir.DataType.FLOAT)
        zeros = editor.op("Sub", flat, flat)
        residues.append(editor.op("ReduceSum", zeros, editor.constant([1]), keepdims=0))
    graph.inputs.extend([read, write])
    total = functools.reduce(functools.partial(editor.op, "Add"), residues)
    total.name = RESIDUE
    graph.outputs.append(total)
    for name in set(state.values()) - set(kept):
        if outputs[name] in graph.outputs:
            graph.outputs.remove(outputs[name])


def _pool(port: Port) -> str:
    return f"motorpool_pool_{port.name}"
