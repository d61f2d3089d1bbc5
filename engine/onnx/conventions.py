"""Finds a graph's action and its recurrent state, from what exporters call them."""

import re
from dataclasses import dataclass

import onnx

from ...adapters.manifest import Input, Manifest, Part
from ...core.errors import PolicyError, listed, nearest
from ...core.specs import UNNAMED
from ..forward import ACTION_NAMES, CHUNK_OUTPUT
from .graph import Port, dims, producers, real_inputs, sources

_ML_AGENTS_ACTIONS = ("continuous_actions", "discrete_actions")
_STATE_WORDS = re.compile(
    r"([hc][xn]?|hidden|cell|recurrent|rnn|lstm|gru|memory|carry|states?|\d+)"
)
_IN_WORDS, _OUT_WORDS = {"in", "ins", "prev", "0"}, {"out", "outs", "next", "new", "n"}
_SHAPE_ONLY_OPS = {
    *("Cast", "Clip", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_DEFAULTS = {
    "action_masks": 1.0,  # ML-Agents: 1 allows an action.
    "time_step": "step",  # Isaac Lab's motion tracking: the frame of the reference motion.
}


@dataclass(frozen=True)
class Roles:
    actions: dict[str, str]
    """The output for each action."""
    state: dict[str, str]
    """For each state input, the output that feeds it at the next step."""
    chunked: bool
    notes: list[str]
    """What names don't settle, with what to put in policy.toml."""

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys([*self.actions.values(), *self.state.values()]))


def find_roles(graph: onnx.GraphProto, manifest: Manifest) -> Roles:
    inputs = [value.name for value in real_inputs(graph)]
    outputs = [value.name for value in graph.output]
    state = _find_state(inputs, outputs, manifest)
    if (declared := manifest.action.output) is not None:
        _check_known("action.output", declared, outputs)
        actions = {UNNAMED: declared}
    else:
        varying = [name for name in outputs if sources(graph, [name]).intersection(inputs)]
        actions = _find_actions(inputs, varying or outputs, set(state.values()))
    chunked = manifest.action.chunk
    if chunked is None:
        chunked = actions == {UNNAMED: CHUNK_OUTPUT}
    unsettled = [v for v in real_inputs(graph) if v.name not in {*state, *manifest.inputs}]
    unused = [v for v in graph.output if v.name not in {*actions.values(), *state.values()}]
    return Roles(actions, state, chunked, _notes(unsettled, unused) if len(inputs) > 1 else [])


def default_inputs(ports: list[Port]) -> dict[str, Input]:
    """Declarations for the inputs that a client needn't send."""
    optional = [port for port in ports if port.name in _DEFAULTS]
    if len(optional) == len(ports):
        return {}
    return {
        port.name: Input(parts=(Part(source=port.name, default=_DEFAULTS[port.name]),))  # pyright: ignore[reportArgumentType]
        for port in optional
    }


def ends_in_tanh(graph: onnx.GraphProto, output: str) -> bool:
    made_by = producers(graph)
    node = made_by.get(output)
    while node is not None and (
        node.op_type in _SHAPE_ONLY_OPS or (node.op_type == "Concat" and len(node.input) == 1)
    ):
        node = made_by.get(node.input[0])
    return node is not None and node.op_type == "Tanh"


def _find_actions(inputs: list[str], outputs: list[str], state: set[str]) -> dict[str, str]:
    found = {
        key: name
        for key in _ML_AGENTS_ACTIONS
        for name in (key, f"deterministic_{key}")  # The later one wins.
        if name in outputs
    }
    if len(found) > 1:
        return found
    others = [name for name in outputs if name not in state]
    named = [*found.values(), *(name for name in ACTION_NAMES if name in outputs)]
    # Stable-Baselines3 leaves its outputs unnamed, and the action comes first.
    if named or len(others) == 1 or (others and inputs == ["input"]):
        return {UNNAMED: [*named, *others][0]}
    raise PolicyError(
        f"the names of the outputs ({listed(outputs)}) don't say which is the action. "
        f'Put this in policy.toml, with the right name:\n[action]\noutput = "{outputs[0]}"'
    )


def _find_state(inputs: list[str], outputs: list[str], manifest: Manifest) -> dict[str, str]:
    by_stem = {_stem(name, _OUT_WORDS): name for name in outputs}
    state: dict[str, str] = {}
    for name in inputs:
        stem = _stem(name, _IN_WORDS)
        # Unless marked "in", a state may be the robot's, with a predicted next one as an output.
        if stem and stem in by_stem and ({*stem} - {"state", "states"} or "in" in name.lower()):
            state[name] = by_stem[stem]
    if len(state) == len(inputs):
        state.clear()
    for name, declared in manifest.inputs.items():
        _check_known(f"inputs.{name}", name, inputs)
        if declared.state is not None:
            _check_known(f"inputs.{name}.state", declared.state, outputs)
            state[name] = declared.state
        elif declared.parts:
            state.pop(name, None)
    if len(state) == len(inputs):
        raise PolicyError("the model has no input for observations")
    return state


def _stem(name: str, markers: set[str]) -> tuple[str, ...]:
    """The words of a state's name, less the one that marks its direction; none for other names."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"^([hc])n$", r"\1_n", name.lower()))
    spelt = [word for word in words if word in markers and not word.isdigit()]
    marker = (spelt or [word for word in words if word in markers] or [None])[0]
    if marker is not None:
        words.remove(marker)
    is_state = all(map(_STATE_WORDS.fullmatch, words)) and not all(map(str.isdigit, words))
    return tuple(words) if is_state else ()


def _check_known(key: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise PolicyError(f"policy.toml: {key}: the model has no {name!r}: {nearest(name, known)}")


def _notes(inputs: list[onnx.ValueInfoProto], unused: list[onnx.ValueInfoProto]) -> list[str]:
    notes: list[str] = []
    for shape in dict.fromkeys(map(_shape, unused)):
        ins, outs = ([v.name for v in values if _shape(v) == shape] for values in (inputs, unused))
        if len(ins) == len(outs) and set(shape) - {1}:
            notes += [
                f"Clients must send {name!r}, which has the shape of the unused output {out!r}. "
                f'If it is state, put this in policy.toml:\n[inputs."{name}"]\nstate = "{out}"'
                for name, out in zip(ins, outs, strict=True)
            ]
    return notes + [
        f"Clients must send {value.name!r}. If it is the model's previous output, put this in "
        f'policy.toml:\n[[inputs."{value.name}".parts]]\nprevious_action = true'
        for value in inputs
        if re.search(r"(prev|last).*action", value.name)
    ]


def _shape(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in dims(value))
