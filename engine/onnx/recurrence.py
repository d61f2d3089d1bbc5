"""Finds recurrent state from the wiring of LSTM, GRU and RNN nodes, whatever its names."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from onnx import helper

from ...core.errors import PolicyError
from ...core.specs import Array
from .flow import LAYOUT_OPS, Flow
from .graph import Port, attributes, copy


@dataclass(frozen=True)
class NodeState:
    """The hidden state of one recurrent node, or an LSTM's cell state."""

    node: onnx.NodeProto
    index: int
    """0 for the hidden state, 1 for the cell state."""

    @property
    def initial(self) -> str:
        """The value that it starts from, or "" for zeros."""
        return next(iter(self.node.input[5 + self.index :]), "")

    @property
    def final(self) -> str:
        return next(iter(self.node.output[1 + self.index :]), "")


def wired_pairs(flow: Flow) -> dict[str, str]:
    """Each input that initialises recurrent nodes, with the output that holds their final state."""
    starts: dict[str, list[str]] = {}
    for node_state in _node_states(flow):
        # A start flag clears the state through a Mul.
        for origin in flow.origins(node_state.initial, through=LAYOUT_OPS | {"Mul"}):
            if origin in flow.inputs:
                starts.setdefault(origin, []).append(node_state.final)
    ends = {name: {*flow.origins(name)} for name in flow.outputs} if starts else {}
    pairs: dict[str, str] = {}
    for name, finals in starts.items():
        for output, held in ends.items():
            if held == {*finals} and flow.may_match(name, output):
                pairs.setdefault(name, output)
    return pairs


def constant_states(flow: Flow) -> list[NodeState]:
    """The states that start from constants at every call, in nodes that read an input."""
    return [
        node_state
        for node_state in _node_states(flow)
        if flow.inputs_of(node_state.node.input[0])
        and not flow.inputs_of(node_state.initial)
        and attributes(node_state.node).get("direction", b"forward") == b"forward"
    ]


def sees_one_step(node_state: NodeState, sequence: Array) -> bool:
    """`sequence` is what its node reads. One that reads a whole history needs no state."""
    return sequence.shape[attributes(node_state.node).get("layout", 0)] == 1


def frozen_error(state: NodeState) -> PolicyError:
    return PolicyError(
        f"the model's {state.node.op_type} sees one step and starts from constant state, so it "
        "can't remember. torch.onnx.export does that to a module that keeps its state in buffers. "
        "Export it with the state as inputs and outputs, or put one of these at the top of "
        'policy.toml:\nfrozen_state = "carry"  # if training carried the state on, from zeros\n'
        'frozen_state = "keep"   # if it started afresh at every step in training too'
    )


def carry(
    model: onnx.ModelProto, frozen: list[tuple[NodeState, Array]]
) -> tuple[onnx.ModelProto, list[Port], dict[str, str]]:
    """Makes these states inputs and outputs. Returns the new model, its new inputs, and the output
    that feeds each.
    """
    model, ports, state = copy(model), list[Port](), dict[str, str]()
    for number, (node_state, sequence) in enumerate(frozen):
        node = next(node for node in model.graph.node if _is_copy(node, node_state.node))
        name, batch_axis = f"motorpool_state_{number}", 1 - attributes(node).get("layout", 0)
        node.input.extend([""] * (6 + node_state.index - len(node.input)))
        node.output.extend([""] * (2 + node_state.index - len(node.output)))
        node.input[5 + node_state.index] = name
        state[name] = node.output[1 + node_state.index] = node_state.final or f"{name}_next"

        shape = [1, 1, attributes(node).get("hidden_size", 0)]
        shape[batch_axis] = sequence.shape[batch_axis]
        element = helper.np_dtype_to_tensor_dtype(sequence.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        if state[name] not in [value.name for value in model.graph.output]:
            model.graph.output.append(onnx.ValueInfoProto(name=state[name]))
        # The node's own batch may be a row's several tokens, which each have their own state.
        axis = batch_axis if shape[batch_axis] == 1 else None
        ports.append(Port(name, tuple(shape), sequence.dtype, axis))
    return model, ports, state


def _node_states(flow: Flow) -> Iterator[NodeState]:
    for node in flow.recurrent_nodes:
        yield from (NodeState(node, index) for index in range(2 if node.op_type == "LSTM" else 1))


def _is_copy(node: onnx.NodeProto, original: onnx.NodeProto) -> bool:
    return next(filter(None, original.output)) in node.output
