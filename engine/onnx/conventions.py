"""Finds a graph's action and its recurrent state, from what exporters call them and wire up."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ...adapters.bundle.manifest import Input, Manifest, Part
from ...core.errors import PolicyError, nearest
from ...core.specs import UNNAMED
from ..forward import ACTION_NAMES, CHUNK_OUTPUT
from . import advice
from .flow import Flow
from .graph import sources
from .names import feedback_pairs, is_generated, plain, state_pairs, suggests_memory, words
from .recurrence import wired_pairs
from .trainers import JOINED_LOGITS, Trainer

_ML_AGENTS_ACTIONS = ("continuous_actions", "discrete_actions")
_ACTIONS = (JOINED_LOGITS, *ACTION_NAMES, "output_actions")  # The last is Sample Factory's.
_ACTOR_WORDS = {
    *("action", "actions", "actor", "policy", "pi", "mu", "mus", "mean", "logits", "probs"),
}
_CRITIC_WORDS = {"value", "values", "critic", "vf", "v"}
_SPREAD_WORDS = {"std", "logstd", "logstds", "sigma", "sigmas", "var", "entropy"}
_START_FLAGS = ("is_init", "is_first", "episode_start", "episode_starts")
_DEFAULTS: dict[str, float | Literal["step", "first_step"]] = {
    "action_masks": 1.0,  # ML-Agents and MaskablePPO: 1 allows an action.
    "time_step": "step",  # Isaac Lab's motion tracking: the index into the reference motion.
    **dict.fromkeys(_START_FLAGS, "first_step"),
}


@dataclass(frozen=True)
class Roles:
    actions: dict[str, str]
    """The output for each action."""
    state: dict[str, str]
    """For each state input, the output that feeds it at the next step."""
    chunked: bool
    notes: list[str]
    """Notes on what couldn't be inferred, with what to put in policy.toml."""
    placeholders: list[str]
    """Inputs that look like state, but which no action ever depends on."""

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys([*self.actions.values(), *self.state.values()]))


def find_roles(flow: Flow, trainer: Trainer | None, manifest: Manifest) -> Roles:
    state = find_state(flow, manifest)
    if declared := manifest.action.outputs:
        for name in declared:
            _check_known("action.output", name, flow.outputs)
        actions = {name if len(declared) > 1 else UNNAMED: name for name in declared}
    else:
        actions = _find_actions(flow, trainer, state)
    chunked = manifest.action.chunk
    if chunked is None:
        chunked = actions == {UNNAMED: CHUNK_OUTPUT}

    unused = [name for name in flow.outputs if name not in {*actions.values(), *state.values()}]
    placeholders = _placeholders(flow, actions.values(), state, manifest)
    settled = {*state, *placeholders, *manifest.inputs, *default_inputs(flow.inputs)}
    sent = [name for name in flow.inputs if name not in settled]
    notes = advice.notes(flow, sent, unused, actions.values()) if len(flow.inputs) > 1 else []
    state = {name: output for name, output in state.items() if name not in placeholders}
    return Roles(actions, state, chunked, notes, placeholders)


def default_inputs(names: list[str]) -> dict[str, Input]:
    """Declarations for the inputs that a client needn't send."""
    optional = [name for name in names if plain(name) in _DEFAULTS]
    if len(optional) == len(names):
        return {}
    return {
        name: Input(parts=(Part(source=name, default=_DEFAULTS[plain(name)]),)) for name in optional
    }


def _find_actions(flow: Flow, trainer: Trainer | None, state: dict[str, str]) -> dict[str, str]:
    outputs = [name for name in flow.outputs if flow.inputs_of(name)] or flow.outputs
    found = {
        key: name
        for key in _ML_AGENTS_ACTIONS
        for name in (key, f"deterministic_{key}")  # The later one wins.
        if name in outputs
    }
    if len(found) > 1:
        return found
    known = [name for name in _ACTIONS if name in outputs]
    others = [name for name in outputs if name not in state.values()]
    observed = [name for name in flow.inputs if name not in state]
    action = (
        next(iter([*found.values(), *known]), None)
        or (others[0] if len(others) == 1 else None)
        or _beside_a_critic(flow, others)
        or _first_of_stable_baselines3(flow, trainer, observed, others)
    )
    if action is None:
        raise advice.unknown_action(flow, others or outputs)
    return {UNNAMED: action}


def _beside_a_critic(flow: Flow, outputs: list[str]) -> str | None:
    """An actor-critic's action. A mean with no critic may be SAC's, which still needs its tanh."""
    said = {name: {*words(name)} for name in outputs}
    critics = [name for name in outputs if said[name] & _CRITIC_WORDS and flow.size(name) == 1]
    rest = [
        name
        for name in outputs
        if name not in critics
        and not said[name] & _SPREAD_WORDS
        and not ({"log", "prob"} <= said[name] and flow.size(name) == 1)
    ]
    return rest[0] if critics and len(rest) == 1 and said[rest[0]] & _ACTOR_WORDS else None


def _first_of_stable_baselines3(
    flow: Flow, trainer: Trainer | None, observed: list[str], outputs: list[str]
) -> str | None:
    """The action of an export that follows Stable-Baselines3's guide, whose outputs are unnamed:
    the action, its value, then its log-probability.
    """
    if not outputs:
        return None
    first, *rest = outputs
    normalises = not flow.follows_a_layer(first) and any(flow.follows(n, first) for n in rest)
    if observed == ["input"] and not normalises and not _CRITIC_WORDS & {*words(first)}:
        return first
    if not (
        all(map(is_generated, outputs))
        and flow.follows_a_layer(first)
        and [flow.size(name) for name in rest] in ([1], [1, 1])
        and not flow.follows(rest[0], first)
    ):
        return None
    # Of several single floats, only the trainer's order tells which is the action.
    distinct = flow.size(first) > 1 or flow.dtype(first) == "int64"
    return first if distinct or trainer == "stable-baselines3" else None


def find_state(flow: Flow, manifest: Manifest) -> dict[str, str]:
    inputs, outputs = flow.inputs, flow.outputs
    state = state_pairs(inputs, outputs)
    # Pairing by wiring or by _in and _out never takes an output that is named as the action.
    free = [name for name in outputs if name not in (*manifest.action.outputs, *ACTION_NAMES)]
    wired = {name: output for name, output in wired_pairs(flow).items() if output in free}
    state = feedback_pairs(inputs, free) | wired | state
    state = {name: state[name] for name in inputs if name in state}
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


def _placeholders(
    flow: Flow, actions: Collection[str], state: dict[str, str], manifest: Manifest
) -> list[str]:
    """State inputs that no action depends on, such as Godot RL's `state_ins` or a critic's LSTM."""
    idle = [
        name
        for name in flow.inputs
        if (name in state or suggests_memory(name)) and name not in manifest.inputs
    ]
    needed = [*actions, *(output for name, output in state.items() if name not in idle)]
    while idle and (live := sources(flow.graph, needed).intersection(idle)):
        idle = [name for name in idle if name not in live]
        needed += [state[name] for name in live if name in state]
    return idle if set(flow.inputs) - {*idle, *state} else [n for n in idle if n in state]


def _check_known(key: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise PolicyError(f"policy.toml: {key}: the model has no {name!r}: {nearest(name, known)}")
