"""Rewrites a graph that was exported at batch 1 to take any batch.

It only proposes. Whether a rewrite is right is for the proof to say.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .graph import SMALL_TENSOR, Port, copy, dims, real_inputs, with_outputs, without_weights

_Shapes = dict[str, tuple[int, ...]]
_Targets = Mapping[int, tuple[int, ...]]
"""New target shapes, by the index of their Reshape node."""

_TRIAL_BATCH = 7
_INDEX_OPS = {"Add", "Concat", "Div", "Gather", "Identity", "Mod", "Mul", "Reshape", "Sub"}


def rewrites(model: onnx.ModelProto, ports: list[Port]) -> Iterator[onnx.ModelProto]:
    """Candidates, likeliest first: the batch axis relabelled, then constant shapes opened too."""
    if any(node.op_type == "Expand" for node in model.graph.node):
        model = _without_idle_expands(model, ports)
    yield _rewritten(model, ports, "batch", {})
    for targets in _reshape_targets(_folded(without_weights(model)), ports):
        if targets:
            yield _rewritten(model, ports, "batch", targets)


def _without_idle_expands(model: onnx.ModelProto, ports: list[Port]) -> onnx.ModelProto:
    """torch.distributions broadcasts a mean against its deviation, so an export of the mean alone
    still computes the deviation, just for its shape. That is an eighth of a small model's time.
    """
    skeleton, model = without_weights(model), copy(model)
    inferred = [_infer(skeleton, ports, batch, {}) for batch in (1, _TRIAL_BATCH)]
    for node in model.graph.node:
        if node.op_type == "Expand" and all(
            node.input[0] in shapes and shapes[node.input[0]] == shapes.get(node.output[0])
            for shapes in inferred
        ):
            node.op_type = "Identity"
            del node.input[1]
    return with_outputs(model, [value.name for value in model.graph.output])


def _rewritten(
    model: onnx.ModelProto, ports: list[Port], batch: int | str, targets: _Targets
) -> onnx.ModelProto:
    model = copy(model)
    by_name = {port.name: port for port in ports}
    for value in real_inputs(model.graph):
        if (port := by_name.get(value.name)) is not None:
            shape = [batch if i == port.batch_axis else size for i, size in enumerate(port.shape)]
            value.type.CopyFrom(
                helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape)
            )
    # Each gets a constant of its own, since exporters share one among equal shapes.
    for index in targets:
        model.graph.node[index].input[1] = f"motorpool_shape_{index}"
    for index, target in targets.items():
        value = numpy_helper.from_array(np.array(target, np.int64))
        constant = helper.make_node("Constant", [], [f"motorpool_shape_{index}"], value=value)
        model.graph.node.insert(0, constant)
    return model


def _reshape_targets(model: onnx.ModelProto, ports: list[Port]) -> Iterator[_Targets]:
    """Follows the batch axis through the Reshapes, depth first, by shape inference."""
    single = _infer(model, ports, 1, {})
    constants = {tensor.name for tensor in model.graph.initializer}
    constants |= {node.output[0] for node in model.graph.node if node.op_type == "Constant"}
    reshapes = [
        (index, node)
        for index, node in enumerate(model.graph.node)
        if node.op_type == "Reshape"
        and node.input[-1] in constants
        and single.keys() >= {node.input[0], node.output[0]}
    ]
    pending: list[tuple[int, _Targets]] = [(0, {})]
    for _ in range(4 * len(reshapes) + 16):
        if not pending:
            return
        settled, targets = pending.pop()
        batched = _infer(model, ports, _TRIAL_BATCH, targets)
        for position, (index, node) in enumerate(reshapes[settled:], settled):
            before, after = node.input[0], node.output[0]
            if before not in batched:
                break  # An earlier choice has broken the graph.
            if choices := _targets(single[before], batched[before], single[after]):
                pending += [(position + 1, {**targets, index: choice}) for choice in choices[::-1]]
                break
        else:
            if all(value.name in batched for value in model.graph.output if value.name in single):
                yield targets


def _targets(
    single: tuple[int, ...], batched: tuple[int, ...], result: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """`result` with -1 at each axis that the batch could land on, likeliest first."""
    if len(single) != len(batched) or single == batched:
        return []
    axis = next(i for i in range(len(single)) if single[i] != batched[i])
    least, most = math.prod(single[:axis]), math.prod(single[: axis + 1])
    places = [
        i
        for i in range(len(result))
        if math.prod(result[:i]) <= most and least <= math.prod(result[: i + 1])
    ]
    places.sort(key=lambda i: (result[i] != 1, i != axis))
    return [(*result[:i], -1, *result[i + 1 :]) for i in places]


def _infer(model: onnx.ModelProto, ports: list[Port], batch: int, targets: _Targets) -> _Shapes:
    """The shape of each value for which inference finds one."""
    try:
        rewritten = _rewritten(model, ports, batch, targets)
        graph = onnx.shape_inference.infer_shapes(rewritten, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        return {}
    return {
        value.name: tuple(map(int, dims(value)))
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
        and all(isinstance(size, int) for size in dims(value))
    }


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Makes a Constant of each node that computes integers from constants, keeping its index.

    Exporters leave such arithmetic on axes and sizes in the graph, and shape inference stops at it.
    """
    known: dict[str, onnx.TensorProto] = {}
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.INT64 and math.prod(tensor.dims) <= SMALL_TENSOR:
            known[tensor.name] = tensor
    for node in model.graph.node:
        if node.op_type in _INDEX_OPS and known.keys() >= set(node.input):
            from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

            feeds = {name: numpy_helper.to_array(known[name]) for name in node.input}
            (value,) = ReferenceEvaluator(node).run(None, feeds)
            tensor = numpy_helper.from_array(np.asarray(value))
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=tensor))
        if node.op_type == "Constant" and node.attribute[0].t.data_type == onnx.TensorProto.INT64:
            known[node.output[0]] = node.attribute[0].t
    return model
