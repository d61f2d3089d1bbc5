"""Recurrent state, in pools that are where the model is."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from ...core.episodes import grown
from ...core.replies import non_finite_rows
from ...core.specs import Array
from .devices import Device, Session
from .graph import Port


class HostPools:
    """As DevicePools, in arrays, which spares a small model two more runs and their bindings."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._pools = {port: np.zeros((2, *port.row_shape), port.dtype) for port in ports}

    def reserve(self, capacity: int) -> None:
        for port, pool in self._pools.items():
            if capacity > len(pool):
                self._pools[port] = grown(pool, capacity)

    def read(self, cells: Array) -> dict[str, Any]:
        return {
            port.name: port.from_rows(pool.take(cells, 0)) for port, pool in self._pools.items()
        }

    def write(self, cells: Array, state: Mapping[str, Any]) -> Array:
        rows = {port.name: port.to_rows(state[port.name]) for port in self._pools}
        for port, pool in self._pools.items():
            pool[cells] = rows[port.name]
        broken = non_finite_rows(rows)
        return np.zeros(len(cells), bool) if broken is None else broken


class DevicePools:
    """Two small graphs move the state: one gathers cells into the layout that the model takes, and
    one scatters the new state back, with each pool bound as both its input and its output.
    """

    def __init__(self, ports: Sequence[Port], device: Device) -> None:
        self._device = device
        self._names = [port.name for port in ports]
        self._gather = Session(_gather_graph(ports), device)
        self._scatter = Session(_scatter_graph(ports), device)
        self._capacity = 2
        self._pools = {
            f"pool{index}": self._upload(np.zeros((self._capacity, *port.shape), port.dtype))
            for index, port in enumerate(ports)
        }

    def reserve(self, capacity: int) -> None:
        """Makes room for this many cells. Nothing else may use the pools meanwhile."""
        if capacity > self._capacity:
            self._pools = {
                name: self._upload(grown(pool.numpy(), capacity))
                for name, pool in self._pools.items()
            }
            self._capacity = capacity

    def read(self, cells: Array) -> dict[str, Any]:
        """An OrtValue for each state input."""
        wanted = {f"state{index}": None for index in range(len(self._names))}
        values = self._gather.run({"cells": cells, **self._pools}, [], wanted)
        return dict(zip(self._names, values.values(), strict=True))

    def write(self, cells: Array, state: Mapping[str, Any]) -> Array:
        """Stores each state input's new value. Returns a mask of the rows that aren't finite."""
        inputs = {f"state{index}": state[name] for index, name in enumerate(self._names)}
        in_place = {f"new_{name}": pool for name, pool in self._pools.items()}
        inputs |= {"cells": cells[:, None], **self._pools}
        return self._scatter.run(inputs, ["residue"], in_place)["residue"] != 0

    def _upload(self, values: Array) -> Any:
        return ort.OrtValue.ortvalue_from_numpy(values, self._device.name, 0)


def _swap(port: Port) -> list[int]:
    """The permutation of [cells, *shape] that trades the cells for the batch axis of size 1."""
    order = list(range(len(port.shape) + 1))
    if port.batch_axis is not None:
        order[0], order[port.batch_axis + 1] = port.batch_axis + 1, 0
    return order


def _gather_graph(ports: Sequence[Port]) -> bytes:
    nodes: list[onnx.NodeProto] = []
    for i, port in enumerate(ports):
        nodes += [
            helper.make_node("Gather", [f"pool{i}", "cells"], [f"rows{i}"]),
            helper.make_node("Transpose", [f"rows{i}"], [f"laid{i}"], perm=_swap(port)),
            helper.make_node("Squeeze", [f"laid{i}"], [f"state{i}"], axes=[0]),
        ]
    return _serialize(nodes, ports, ["pool"], [f"state{i}" for i in range(len(ports))])


def _scatter_graph(ports: Sequence[Port]) -> bytes:
    nodes: list[onnx.NodeProto] = []
    for i, port in enumerate(ports):
        nodes += [
            helper.make_node("Unsqueeze", [f"state{i}"], [f"laid{i}"], axes=[0]),
            helper.make_node("Transpose", [f"laid{i}"], [f"rows{i}"], perm=_swap(port)),
            helper.make_node("ScatterND", [f"pool{i}", "cells", f"rows{i}"], [f"new_pool{i}"]),
            # x - x is 0 for a finite x, and NaN for any other.
            helper.make_node("Flatten", [f"rows{i}"], [f"flat{i}"]),
            helper.make_node("Cast", [f"flat{i}"], [f"x{i}"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Sub", [f"x{i}", f"x{i}"], [f"zeros{i}"]),
            helper.make_node("ReduceSum", [f"zeros{i}"], [f"residue{i}"], axes=[1], keepdims=0),
        ]
    nodes.append(helper.make_node("Sum", [f"residue{i}" for i in range(len(ports))], ["residue"]))
    outputs = ["residue", *(f"new_pool{i}" for i in range(len(ports)))]
    return _serialize(nodes, ports, ["pool", "state"], outputs)


def _serialize(
    nodes: list[onnx.NodeProto], ports: Sequence[Port], prefixes: list[str], outputs: list[str]
) -> bytes:
    inputs = [helper.make_tensor_value_info("cells", onnx.TensorProto.INT64, None)]
    inputs += [
        helper.make_tensor_value_info(
            f"{prefix}{i}", helper.np_dtype_to_tensor_dtype(port.dtype), None
        )
        for prefix in prefixes
        for i, port in enumerate(ports)
    ]
    graph = helper.make_graph(
        nodes, "state", inputs, [onnx.ValueInfoProto(name=n) for n in outputs]
    )
    opsets = [helper.make_opsetid("", 12)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()
