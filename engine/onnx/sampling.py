"""Rewrites a graph's sampling ops as inputs, so that the episode's seed decides their noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from ...adapters.bundle.manifest import Input, Part
from ...core.specs import Array
from .graph import Port, attributes, stored_tensors, walk, with_outputs

_SAMPLERS = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}


@dataclass(frozen=True)
class Seeded:
    model: onnx.ModelProto
    ports: list[Port]
    """The new inputs."""
    declarations: dict[str, Input]


def samplers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that draw random numbers, in subgraphs too."""
    constants = stored_tensors(graph)

    def trains(dropout: onnx.NodeProto) -> bool:
        mode = dropout.input[2] if len(dropout.input) > 2 else ""
        return mode != "" and bool(
            mode not in constants or onnx.numpy_helper.to_array(constants[mode]).any()
        )

    return [
        node
        for node in walk(graph.node)
        if node.op_type in _SAMPLERS or (node.op_type == "Dropout" and trains(node))
    ]


def seed_samplers(
    model: onnx.ModelProto, run_once: Callable[[onnx.ModelProto], Mapping[str, Array]]
) -> Seeded:
    """Replaces each sampler with a noise input, changing the model in place.

    Samplers that draw more than once a step, as in a loop's body, are left. `run_once` gives a
    model's outputs for one row, from which the noise's shapes are learnt.
    """
    graph, seeded = model.graph, Seeded(model, [], {})
    chosen = [
        n.output[0]
        for n in graph.node
        if n.op_type in _SAMPLERS and attributes(n).get("sample_size", 1) == 1
    ]
    for number, output in enumerate(chosen):
        index, node = next((i, n) for i, n in enumerate(graph.node) if output in n.output)
        name, given = f"motorpool_noise_{number}", attributes(node)
        # No sampler is ever run: from opset 22 they have no kernel.
        like = np.zeros(given.get("shape", ()), np.float32)
        if node.input:
            like = run_once(with_outputs(model, node.input))[node.input[0]]
        element = helper.np_dtype_to_tensor_dtype(like.dtype)
        if node.op_type.startswith("Random"):
            element = given.get("dtype", element)
        part, nodes = _replacement(node, name, element)
        del graph.node[index]
        for replacement in reversed(nodes):
            graph.node.insert(index, replacement)
        graph.input.append(helper.make_tensor_value_info(name, element, like.shape))
        dtype, axis = (
            helper.tensor_dtype_to_np_dtype(element),
            0 if like.shape[:1] == (1,) else None,
        )
        seeded.ports.append(Port(name, like.shape, dtype, axis))
        seeded.declarations[name] = Input(parts=(part,))
    return seeded


def _replacement(
    node: onnx.NodeProto, noise: str, element: int
) -> tuple[Part, list[onnx.NodeProto]]:
    given, make = attributes(node), helper.make_node
    if node.op_type == "Multinomial":
        # The largest of logits plus Gumbel noise is a draw from their softmax.
        return Part(noise="gumbel"), [
            make("Add", [node.input[0], noise], [f"{noise}_scores"]),
            make("ArgMax", [f"{noise}_scores"], [f"{noise}_best"], axis=1, keepdims=1),
            make(
                "Cast",
                [f"{noise}_best"],
                node.output,
                to=given.get("dtype", onnx.TensorProto.INT32),
            ),
        ]
    if node.op_type == "Bernoulli":
        return Part(noise="uniform"), [
            make("Less", [noise, node.input[0]], [f"{noise}_hit"]),
            make("Cast", [f"{noise}_hit"], node.output, to=given.get("dtype", element)),
        ]
    if node.op_type.startswith("RandomNormal"):
        part = Part(noise="normal", scale=given.get("scale"), offset=given.get("mean"))
    else:
        low = given.get("low", 0.0)
        part = Part(noise="uniform", scale=given.get("high", 1.0) - low, offset=low)
    return part, [make("Identity", [noise], node.output)]
