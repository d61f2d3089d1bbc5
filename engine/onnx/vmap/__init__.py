"""Turns a graph for one row into a graph for any number, as `jax.vmap` turns a function.

Each op has a rule that applies it to every row apart, so no row can affect another. A graph that
declares a batch axis is treated alike: what it does at a batch of 1 is what each row gets.
"""

from collections.abc import Callable, Mapping

import onnx
import onnx_ir as ir

from ....core.specs import Tensors
from ..editing import computed_from, is_used
from ..graph import SHAPE_OPS, copy
from . import arithmetic, axes, indexing
from .operands import NoRuleError, Operand, RowAxis, Writer
from .tracing import Trace, trace, with_settled_branches

__all__ = ["NoRuleError", "vmap"]

_RULES = arithmetic.RULES | axes.RULES | indexing.RULES


def vmap(
    model: onnx.ModelProto,
    row_shapes: Mapping[str, tuple[int, ...]],
    run: Callable[[onnx.ModelProto], Tensors],
) -> onnx.ModelProto:
    """Its inputs are [rows, *row_shape]. Each output has the rows first, in no promised shape.

    `run` gives a model's outputs for one valid row. Raises NoRuleError.
    """
    model = with_settled_branches(model, run)
    edited = ir.from_proto(copy(model))  # A copy, since renaming a weight would change the source.
    edited.ir_version = max(edited.ir_version, 4)  # From then on, weights needn't be inputs.
    graph = edited.graph
    for weight in [value for value in graph.inputs if value.name not in row_shapes]:
        graph.inputs.remove(weight)
    varying = computed_from(graph, graph.inputs)
    nodes = [node for node in graph if not varying.isdisjoint(node.outputs)]
    for node in nodes:
        if (node.domain, node.op_type) not in _RULES:
            raise NoRuleError(node)

    traced = trace(model, graph, nodes, varying, run)
    writer = Writer(edited, traced)
    operands: dict[ir.Value, Operand] = {}
    for value in graph.inputs:
        row_shape = row_shapes[str(value.name)]
        value.shape = ir.Shape(["rows", *row_shape])
        operands[value] = Operand(value, traced.shapes[value], RowAxis((1, *row_shape), 0, 1))
    for node in [node for node in graph if node.op_type in SHAPE_OPS]:
        writer.settle(node)
    for node in nodes:
        given = [value and _operand(value, operands, traced) for value in node.inputs]
        results = _RULES[node.domain, node.op_type](writer, node, *given)
        if any(map(is_used, node.outputs[len(results) :])):
            raise NoRuleError(node)
        operands.update(zip(node.outputs, results, strict=False))

    for index, output in enumerate([*graph.outputs]):
        result = writer.rows_first(_operand(output, operands, traced))
        if result.producer() is None or result.is_graph_output():
            result = writer.op("Identity", result)
        name, output.name = output.name, output.name if output.is_graph_input() else result.name
        result.name, graph.outputs[index] = name, result
    _remove_unused(graph)
    return ir.to_proto(edited)


def _remove_unused(graph: ir.Graph) -> None:
    """Not onnx-ir's own pass, which builds every op's schema and so takes longer than a load."""
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            graph.remove(node, safe=True)
    for name in [name for name, weight in graph.initializers.items() if not is_used(weight)]:
        del graph.initializers[name]


def _operand(value: ir.Value, operands: Mapping[ir.Value, Operand], traced: Trace) -> Operand:
    return operands.get(value) or Operand(value, traced.shapes[value], None)
