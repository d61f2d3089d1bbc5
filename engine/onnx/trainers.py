"""What each trainer's own player does outside the graph, so that a MatchedModel can do the same.

A trainer is known by the names of its layers, which PyTorch's exporters give to the weights.
"""

import re
from dataclasses import replace
from typing import Literal

import numpy as np
import onnx

from ...core.specs import Array, Coding, TensorSpec
from .flow import LAYOUT_OPS, Flow
from .graph import Port, attributes, copy, dims, without_weights
from .names import words

Trainer = Literal["stable-baselines3", "rl_games", "rllib"]
JOINED_LOGITS = "joined_logits"

_LAYERS: dict[Trainer, re.Pattern[str]] = {
    "stable-baselines3": re.compile(
        r"extractor\.(policy_net|cnn|extractors)\.|\b(latent_pi|q_net\.q_net|quantile_net)\."
    ),
    "rl_games": re.compile(r"\ba2c_network\."),
    "rllib": re.compile(r"\b(_logits(_branch)?\._model|encoder\.(actor_)?encoder\.net)\."),
}
# TD3's and ARS's only layers. The names are common, so the nodes must confirm the trainer.
_PLAIN_LAYERS = re.compile(r"\b(mu\.\d+|action_net)\.")
_LAYER_NAME = re.compile(r"(\w+)(\._model|\.net\.mlp)?(\.\d+)?\.(weight|bias)$")
_RL_GAMES_DEVIATIONS = {"log_std", "logstd", "sigma"}
_LINEAR_OPS = {"Add", "Conv", "Gemm", "MatMul"}
_CHOOSING_OPS = {"ArgMax", "Multinomial"}
_ROUNDING_OPS = {"Bernoulli", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round"}


def find_trainer(flow: Flow) -> Trainer | None:
    for trainer, layers in _LAYERS.items():
        if any(map(layers.search, flow.weights)):
            return trainer
    if any(map(_PLAIN_LAYERS.search, flow.weights)) and any(
        map(_is_from_stable_baselines3, flow.graph.node)
    ):
        return "stable-baselines3"
    # The names in rl_games' export notebooks, which trace the network without its player.
    if {"mu", "value"} <= {*flow.outputs} and _RL_GAMES_DEVIATIONS.intersection(flow.outputs):
        return "rl_games"
    return None


def with_joined_branches(flow: Flow, trainer: Trainer | None) -> Flow:
    """Joins rl_games' logits into one output. It exports one for each branch, under wrong names."""
    if trainer != "rl_games":
        return flow
    branches = [name for name in flow.outputs if _heads(flow, name) == {"logits"}]
    if len(branches) < 2:
        return flow
    model = copy(flow.model)
    model.graph.node.append(onnx.helper.make_node("Concat", branches, [JOINED_LOGITS], axis=1))
    model.graph.output.append(onnx.ValueInfoProto(name=JOINED_LOGITS))
    return Flow(model)


def action_spec(flow: Flow, trainer: Trainer | None, output: str, frame: TensorSpec) -> TensorSpec:
    """`frame`, with what the graph and its trainer say of the output's values."""
    last = flow.last_ops(output)
    if last <= _CHOOSING_OPS:
        highest = _highest_choices(flow, output, frame)
        if highest is not None:
            return replace(frame, bounds=(np.array(0), highest), coding="index")
    if frame.dtype.kind != "f":
        return frame
    squashed = flow.last_ops(output, through=LAYOUT_OPS | {"Clip"}) == {"Tanh"}
    return replace(frame, squashed=squashed, coding=_coding(flow, trainer, output, squashed))


def input_spec(flow: Flow, trainer: Trainer | None, port: Port) -> TensorSpec:
    """Stable-Baselines3 divides an image by 255 in the graph, but transposes it outside."""
    pixels = (
        trainer == "stable-baselines3"
        and len(port.row_shape) == 3
        and any(
            node.op_type == "Div"
            and flow.origins(node.input[0], through=("Cast", "Identity")) == [port.name]
            and flow.number(node.input[1]) == 255
            for node in flow.graph.node
        )
    )
    return TensorSpec(port.row_shape, port.dtype, coding="pixels" if pixels else None)


def _is_from_stable_baselines3(node: onnx.NodeProto) -> bool:
    """The older exporter names a node after its module, and the newer one notes its class."""
    return "features_extractor/flatten" in node.name or any(
        "stable_baselines3." in entry.value or "sb3_contrib." in entry.value
        for entry in node.metadata_props
        if entry.key == "pkg.torch.onnx.class_hierarchy"
    )


def _coding(flow: Flow, trainer: Trainer | None, output: str, squashed: bool) -> Coding | None:
    last, said = flow.last_ops(output), {*words(output)}
    if last <= _ROUNDING_OPS:
        return "whole"
    if last <= {"Softmax"} or (said & {"probs", "probabilities"} and "log" not in said):
        return "probabilities"
    if last <= {"LogSoftmax"}:
        return "logits"
    # An author's wrapper may already do the player's work, so the output must be the head's own.
    heads = _heads(flow, output)
    if trainer == "rl_games" and (output == "mu" or heads == {"mu"}):
        return "clamped"
    if trainer == "rllib" and heads and heads <= {"_logits", "_logits_branch", "pi"}:
        return "distribution"
    if trainer == "stable-baselines3" and squashed:
        return "normalized"
    if heads and heads <= {"action_net", "q_net", "logits"}:
        return "logits"
    return "logits" if "logits" in said or {"q", "values"} <= said else None


def _heads(flow: Flow, output: str) -> set[str]:
    """The names of the linear layers whose results the output holds, with "" for anything else."""
    found: set[str] = set()
    for origin in flow.origins(output, through=LAYOUT_OPS | {"Clip", "Max", "Min"}):
        node = flow.made_by.get(origin)
        if not flow.inputs_of(origin):
            continue  # Such as deviations that are learnt apart from the observation.
        weights = [*node.input] if node is not None and node.op_type in _LINEAR_OPS else []
        layers = map(_LAYER_NAME.search, weights)
        found.add(next((layer[1] for layer in layers if layer), ""))
    return found


def _highest_choices(flow: Flow, output: str, frame: TensorSpec) -> Array | None:
    """The highest index that each of the output's values can be, if shape inference shows it."""
    inferred = onnx.shape_inference.infer_shapes(without_weights(flow.model), data_prop=True).graph
    shapes = {v.name: dims(v) for v in (*inferred.input, *inferred.value_info, *inferred.output)}
    counts: list[int] = []
    for node in (flow.made_by[origin] for origin in flow.origins(output)):
        default = 1 if node.op_type == "Multinomial" else 0
        axis = attributes(node).get("axis", default)
        shape = shapes.get(node.input[0])
        if not shape or not isinstance(count := shape[axis], int):
            return None
        counts.append(count)
    if len({*counts}) == 1:
        return np.array(counts[0] - 1)
    reordered = flow.last_ops(output, through=LAYOUT_OPS - {"Gather", "Slice"}) - _CHOOSING_OPS
    return np.array(counts) - 1 if frame.shape == (len(counts),) and not reordered else None
