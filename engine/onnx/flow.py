"""A graph's dataflow: which values depend on which inputs and outputs, and through what ops."""

import math
from collections.abc import Collection
from functools import cached_property

import onnx
from onnx import numpy_helper

from .graph import SHAPE_OPS, dims, producers, real_inputs, walk

LAYOUT_OPS = frozenset(
    {
        *("Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
        *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    }
)
"""These move values about, and compute none."""
RECURRENT_OPS = frozenset({"GRU", "LSTM", "RNN"})
_LAYER_OPS = RECURRENT_OPS | {
    *("Conv", "ConvInteger", "Einsum", "Gemm", "MatMul", "MatMulInteger"),
    *("QLinearConv", "QLinearMatMul", "If", "Loop", "Scan"),
}
_A_LAYER = ""  # No value has this name, so it can mark those that come after a layer.


class Flow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.graph = graph = model.graph
        self.inputs = [value.name for value in real_inputs(graph)]
        self.outputs = [value.name for value in graph.output]
        self.made_by = producers(graph)
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self._ports = {value.name: value for value in (*graph.input, *graph.output)}

        ports = {*self.inputs, *self.outputs}
        self._upstream = {name: frozenset([name]) for name in self.inputs}
        for node in graph.node:
            if node.op_type not in SHAPE_OPS:
                read = frozenset[str]().union(*(self._upstream.get(n, ()) for n in _reads(node)))
                if node.op_type in _LAYER_OPS and read:
                    read |= {_A_LAYER}
                for name in filter(None, node.output):
                    self._upstream[name] = read | {name} if name in ports else read

    def follows(self, name: str, port: str) -> bool:
        """Whether a value depends on what this input or output holds, and not just on its shape."""
        return port in self._upstream.get(name, ())

    def inputs_of(self, name: str) -> list[str]:
        return [port for port in self.inputs if self.follows(name, port)]

    def follows_a_layer(self, name: str) -> bool:
        """False for a value that is only its inputs rescaled or rearranged."""
        return self.follows(name, _A_LAYER)

    def origins(self, name: str, *, through: Collection[str] = LAYOUT_OPS) -> list[str]:
        """The values that this one is put together from by those ops, in order, each once."""
        found: list[str] = []
        pending, seen = [name], set[str]()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            node = self.made_by.get(value)
            if node is None or node.op_type not in through:
                found.append(value)
            else:
                joins = node.op_type in ("Concat", "Mul")
                pending += reversed(node.input if joins else node.input[:1])
        return found

    def last_ops(self, name: str, *, through: Collection[str] = LAYOUT_OPS) -> set[str]:
        """The ops that compute the values of `origins`. An input or a constant counts as ""."""
        nodes = map(self.made_by.get, self.origins(name, through=through))
        return {"" if node is None else node.op_type for node in nodes}

    def shape(self, port: str) -> tuple[int, ...]:
        """As declared, with 1 for each size that is left open."""
        return tuple(size if isinstance(size, int) else 1 for size in dims(self._ports[port]))

    def may_match(self, port: str, other: str) -> bool:
        """Whether their declared shapes agree wherever both give a size."""
        ours, theirs = dims(self._ports[port]), dims(self._ports[other])
        return len(ours) == len(theirs) and all(
            a == b or isinstance(a, str) or isinstance(b, str)
            for a, b in zip(ours, theirs, strict=True)
        )

    def size(self, port: str) -> int:
        return math.prod(self.shape(port))

    def dtype(self, port: str) -> str:
        element = self._ports[port].type.tensor_type.elem_type
        return onnx.helper.tensor_dtype_to_np_dtype(element).name if element else "unknown"

    def number(self, name: str) -> float | None:
        """The value of a constant that is one number."""
        origin = self.origins(name, through=("Identity", "Cast"))[0]
        tensor, node = self.weights.get(origin), self.made_by.get(origin)
        if node is not None and node.op_type == "Constant" and node.attribute[0].name == "value":
            tensor = node.attribute[0].t
        if tensor is None or math.prod(tensor.dims) != 1:
            return None
        return float(numpy_helper.to_array(tensor).item())

    @cached_property
    def recurrent_nodes(self) -> list[onnx.NodeProto]:
        return [node for node in self.graph.node if node.op_type in RECURRENT_OPS]


def _reads(node: onnx.NodeProto) -> list[str]:
    if node.op_type not in ("If", "Loop", "Scan", "SequenceMap"):
        return [*node.input]
    returned = [value.name for attribute in node.attribute for value in attribute.g.output]
    return [*returned, *(name for inner in walk([node]) for name in inner.input)]
