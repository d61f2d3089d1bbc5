"""Runs a graph once, to learn what the rules need: shapes, and the numbers that ops are set by.

No op with a rule has a shape that depends on its input's values, so one row tells for all.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ....core.specs import Array, Tensors
from ..editing import Editor, computed_from
from ..graph import SHAPE_OPS

_Run = Callable[[onnx.ModelProto], Tensors]
_SET_BY_NUMBERS = ("CumSum", "Pad", "Reduce", "Resize", "Slice", "Tile", "Upsample")
"""The ops whose rules read the axes or sizes in their later inputs."""


@dataclass(frozen=True)
class Trace:
    shapes: dict[ir.Value, tuple[int, ...]]
    numbers: dict[ir.Value, Array]


def trace(model: ir.Model, nodes: Sequence[ir.Node], varying: Set[ir.Value], run: _Run) -> Trace:
    """For these nodes, and the graph's inputs and outputs."""
    graph = model.graph
    touched = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
    shaped = [*dict.fromkeys(v for v in (*graph.inputs, *graph.outputs, *touched) if v.name)]
    settings = [v for n in nodes if n.op_type.startswith(_SET_BY_NUMBERS) for v in n.inputs[1:]]
    settings += [node.outputs[0] for node in graph if node.op_type in SHAPE_OPS]
    numbered = [*dict.fromkeys(value for value in settings if value and value not in varying)]
    asked = [*(("Shape", value) for value in shaped), *(("Identity", value) for value in numbered)]
    answers = _evaluate(model, asked, run)
    shapes = {value: tuple(shape.tolist()) for value, shape in zip(shaped, answers, strict=False)}
    return Trace(shapes, dict(zip(numbered, answers[len(shaped) :], strict=True)))


def inline_settled_branches(model: ir.Model, run: _Run) -> None:
    """Exporters write an If on a shape, as for `squeeze`. Every row takes the same branch of it."""
    graph = model.graph
    while True:
        varying = computed_from(graph, graph.inputs)
        settled = {
            n: c for n in graph if n.op_type == "If" and (c := n.inputs[0]) and c not in varying
        }
        if not settled:
            return
        conditions = _evaluate(model, (("Identity", c) for c in settled.values()), run)
        for node, condition in zip(settled, conditions, strict=True):
            _inline(graph, node, "then_branch" if condition.item() else "else_branch")
        NameFixPass()(model)


def _inline(graph: ir.Graph, node: ir.Node, taken: str) -> None:
    branch = node.attributes[taken].as_graph()
    inner, results = [*branch], [*branch.outputs]
    branch.outputs.clear()
    for name in [*branch.initializers]:
        weight = branch.initializers.pop(name)
        weight.name = f"{node.outputs[0].name}/{name}"
        graph.register_initializer(weight)
    branch.remove(inner)
    graph.insert_before(node, inner)
    for other in node.attributes.values():  # Or the branch not taken would keep its inputs in use.
        for unused in other.as_graph().all_nodes():
            for index in range(len(unused.inputs)):
                unused.replace_input_with(index, None)
    copies = [ir.node("Identity", [result]) for result in results]
    graph.insert_before(node, copies)
    Editor(graph, "branch").replace(node, (copy.outputs[0] for copy in copies))


def _evaluate(model: ir.Model, asked: Iterable[tuple[str, ir.Value]], run: _Run) -> list[Array]:
    """The result of each of these ops on its value."""
    proto = ir.to_proto(model)
    del proto.graph.output[:], proto.graph.value_info[:]
    for index, (kind, value) in enumerate(asked):
        name = f"motorpool_traced_{index}"
        proto.graph.node.append(onnx.helper.make_node(kind, [str(value.name)], [name]))
        proto.graph.output.add(name=name)
    return [*run(proto).values()]
