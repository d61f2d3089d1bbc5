"""Makes the choices that version 2 of ML-Agents' format leaves to Unity."""

import onnx
from onnx import helper

from ...core.errors import PolicyError
from .flow import Flow
from .graph import copy


def gives_log_probabilities(flow: Flow, output: str) -> bool:
    """From version 3 on, a discrete action is sampled in the graph."""
    if "version_number" not in flow.outputs or flow.number("version_number") != 2:
        return False
    discrete = flow.number("is_continuous_control") == 0
    return output == "discrete_actions" or (output == "action" and discrete)


def with_choices(flow: Flow, output: str) -> tuple[onnx.ModelProto, str]:
    """A copy that samples each branch, as Unity does, and the name of its new output."""
    joins = ("Concat", "Identity")
    if not flow.last_ops(output, through=joins) <= {"Log", "LogSoftmax"}:
        raise PolicyError(
            f"in version 2 of ML-Agents' format {output!r} holds log-probabilities, and this graph "
            "doesn't show where each branch ends. Put this in policy.toml, with the behaviour's "
            'branch sizes:\n[action]\nchoose = "sample"\nbranches = [SIZE, ...]\n'
            '[profile]\noutput.kind = "logits"'
        )
    model, name = copy(flow.model), f"{output}_sampled"
    branches = flow.origins(output, through=joins)
    choices = [f"{name}_{index}" for index in range(len(branches))]
    for branch, choice in zip(branches, choices, strict=True):
        model.graph.node.append(
            helper.make_node("Multinomial", [branch], [choice], dtype=onnx.TensorProto.INT64)
        )
    model.graph.node.append(helper.make_node("Concat", choices, [name], axis=1))
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    return model, name
