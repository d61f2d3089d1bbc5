"""Rewrites a graph's sampling ops as inputs, so that the episode's seed decides their noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...adapters.manifest import Input, Part
from ...core.specs import Array
from .graph import Port, copy, producers, walk, with_outputs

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
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        n: p.attribute[0].t for n, p in producers(graph).items() if p.op_type == "Constant"
    }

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
    """Leaves those that have no one noise tensor a step, such as a sampler in a loop's body.

    `run_once` gives a model's outputs for one row, which is how the noise's shapes are learnt.
    """
    model = copy(model)
    chosen = {
        index: node.input[0] if node.op_type in ("Bernoulli", "Multinomial") else node.output[0]
        for index, node in enumerate(model.graph.node)
        if node.op_type in _SAMPLERS and _attributes(node).get("sample_size", 1) == 1
    }
    seeded = Seeded(model, [], {})
    values = run_once(with_outputs(model, chosen.values())) if chosen else {}
    for number, (index, like) in reversed([*enumerate(chosen.items())]):
        name, shape, dtype = f"motorpool_noise_{number}", values[like].shape, values[like].dtype
        element = helper.np_dtype_to_tensor_dtype(dtype)
        part, nodes = _replacement(model.graph.node[index], name, element)
        del model.graph.node[index]
        for node in reversed(nodes):
            model.graph.node.insert(index, node)
        model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        seeded.ports.append(Port(name, shape, np.dtype(dtype), 0 if shape[:1] == (1,) else None))
        seeded.declarations[name] = Input(parts=(part,))
    return seeded


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _replacement(
    node: onnx.NodeProto, noise: str, element: int
) -> tuple[Part, list[onnx.NodeProto]]:
    given, make = _attributes(node), helper.make_node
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
