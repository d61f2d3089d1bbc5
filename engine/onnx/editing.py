"""What the rewrites on onnx-ir share: a way to write nodes, and which values follow from which."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from .graph import SHAPE_OPS, without_weights

_FILLING_OPS = ("ConstantOfShape", "Expand", "Range", "Tile")
"""From sizes, these make tensors of any size."""
_MAX_RANK = 8


class Editor:
    """Adds nodes at a graph's end. `graph.sort()` then puts them in their places."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        """The new values' names begin with the prefix, which no other editor of the model has."""
        self.graph, self._prefix, self._count = graph, f"motorpool_{prefix}", 0

    def op(
        self, kind: str, *inputs: ir.Value | None, output: str | None = None, **attributes: Any
    ) -> ir.Value:
        return self._node(kind, inputs, [output or self._name()], attributes).outputs[0]

    def split(self, x: ir.Value, sizes: list[int], *, axis: int) -> list[ir.Value]:
        names = [self._name() for _ in sizes]
        return [*self._node("Split", [x, self.constant(sizes)], names, {"axis": axis}).outputs]

    def _node(
        self,
        kind: str,
        inputs: Iterable[ir.Value | None],
        outputs: list[str],
        attributes: dict[str, Any],
    ) -> ir.Node:
        values = [ir.Value(name=name) for name in outputs]
        return ir.node(
            kind, [*inputs], attributes, outputs=values, graph=self.graph, name=self._name()
        )

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> ir.Value:
        return self.initializer(ir.Tensor(np.array(values, dtype, order="C"), name=self._name()))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", x, self.constant(shape))

    def replace(self, node: ir.Node, outputs: Iterable[ir.Value]) -> None:
        """Removes a node. These take the places of its outputs, names and all."""
        pairs = [*zip(node.outputs, outputs, strict=False)]
        for old, new in pairs:
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)
        for old, new in pairs:
            new.name, new.type, new.shape = old.name, old.type, old.shape

    def _name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"


def skeleton(model: onnx.ModelProto) -> ir.Model:
    """The model with inferred shapes, and without its large weights until `restore_weights`."""
    return ir.from_proto(onnx.shape_inference.infer_shapes(without_weights(model), data_prop=True))


def restore_weights(edited: ir.Model, source: onnx.ModelProto) -> None:
    for tensor in source.graph.initializer:
        if (value := edited.graph.initializers.get(tensor.name)) is not None:
            value.const_value = ir.serde.deserialize_tensor(tensor)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def known_sizes(value: ir.Value | None, axes: slice) -> list[int] | None:
    """The sizes of these axes, if shape inference has found them all."""
    if value is None or value.shape is None:
        return None
    sizes = [*value.shape][axes]
    known = [size for size in sizes if isinstance(size, int)]
    return known if len(known) == len(sizes) else None


def computed_from(graph: ir.Graph, inputs: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and all that depend on what they hold rather than only on their shapes."""
    found = set(inputs)
    for node in graph:
        bodies = [
            a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH
        ]
        reads = [*node.inputs, *(v for body in bodies for n in body.all_nodes() for v in n.inputs)]
        if node.op_type not in SHAPE_OPS and not found.isdisjoint(reads):
            found.update(node.outputs)
            for body in bodies:
                carried = body.inputs[node.op_type == "Loop" :]  # A loop's first is its counter.
                found |= computed_from(body, [*found, *carried])
    return found


def shape_arithmetic(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that work only on sizes and on a few constant numbers."""
    sizes, nodes = set[ir.Value](), list[ir.Node]()
    for node in graph.all_nodes():
        others = [value for value in node.inputs if value and value not in sizes]
        constants = [ir.convenience.get_const_tensor(value) for value in others]
        if node.op_type in SHAPE_OPS or (
            node.op_type not in _FILLING_OPS
            and not sizes.isdisjoint(node.inputs)
            and all(tensor is not None and tensor.size <= _MAX_RANK for tensor in constants)
        ):
            sizes.update(node.outputs)
            nodes.append(node)
    return [node for node in nodes if node.op_type not in SHAPE_OPS]
