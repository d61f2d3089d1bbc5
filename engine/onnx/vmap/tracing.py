"""Runs a graph once, to learn what the rules need: shapes, and the numbers that ops are set by.

No op with a rule has a shape that depends on its input's values, so one row tells for all.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ....core.specs import Array, Tensors
from ..editing import Editor, computed_from
from ..graph import SHAPE_OPS, copy

_Run = Callable[[onnx.ModelProto], Tensors]
_SET_BY_NUMBERS = ("CumSum", "Pad", "Reduce", "Resize", "Slice", "Tile", "Upsample")
"""The ops whose rules read the axes or sizes in their later inputs."""


@dataclass(frozen=True)
class Trace:
    shapes: dict[ir.Value, tuple[int, ...]]
    numbers: dict[ir.Value, Array]


def trace(
    model: onnx.ModelProto,
    graph: ir.Graph,
    nodes: Sequence[ir.Node],
    varying: Set[ir.Value],
    run: _Run,
) -> Trace:
    """For these nodes, and the inputs and outputs of `graph`, which is the model's."""
    touched = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
    named = dict.fromkeys(v for v in (*graph.inputs, *graph.outputs, *touched) if v.name)
    shapes = {v: tuple(v.const_value.shape.numpy()) for v in named if v.const_value is not None}
    shaped = [value for value in named if value not in shapes]
    settings = [v for n in nodes if n.op_type.startswith(_SET_BY_NUMBERS) for v in n.inputs[1:]]
    settings += [node.outputs[0] for node in graph if node.op_type in SHAPE_OPS]
    numbered = [*dict.fromkeys(value for value in settings if value and value not in varying)]
    asked = [*(("Shape", value) for value in shaped), *(("Identity", value) for value in numbered)]
    answers = _evaluate(model, asked, run)
    shapes |= {value: tuple(shape.tolist()) for value, shape in zip(shaped, answers, strict=False)}
    return Trace(shapes, dict(zip(numbered, answers[len(shaped) :], strict=True)))


def with_settled_branches(model: onnx.ModelProto, run: _Run) -> onnx.ModelProto:
    """Exporters write an If on a shape, as for `squeeze`. Every row takes the same branch of it."""
    while any(node.op_type == "If" for node in model.graph.node):
        from onnx_ir.passes.common import NameFixPass

        graph = (edited := ir.from_proto(copy(model))).graph
        varying = computed_from(graph, (v for v in graph.inputs if not v.is_initializer()))
        settled = {
            n: c for n in graph if n.op_type == "If" and (c := n.inputs[0]) and c not in varying
        }
        if not settled:
            break
        conditions = _evaluate(model, (("Identity", c) for c in settled.values()), run)
        for node, condition in zip(settled, conditions, strict=True):
            _inline(graph, node, "then_branch" if condition.item() else "else_branch")
        NameFixPass()(edited)
        edited.ir_version = max(edited.ir_version, 4)  # A branch's weights aren't inputs.
        model = ir.to_proto(edited)
    return model


def _inline(graph: ir.Graph, node: ir.Node, taken: str) -> None:
    branch = node.attributes[taken].as_graph()
    inner, returned = [*branch], [*branch.outputs]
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
    results = [ir.node("Identity", [value]) for value in returned]
    graph.insert_before(node, results)
    Editor(graph, "branch").replace(node, (result.outputs[0] for result in results))


def _evaluate(
    model: onnx.ModelProto, asked: Iterable[tuple[str, ir.Value]], run: _Run
) -> list[Array]:
    """The result of each of these ops on its value."""
    proto = copy(model)
    del proto.graph.output[:], proto.graph.value_info[:]
    for index, (kind, value) in enumerate(asked):
        name = f"motorpool_traced_{index}"
        proto.graph.node.add(op_type=kind, input=[str(value.name)], output=[name])
        proto.graph.output.add(name=name)
    return [*run(proto).values()]
