"""Reads an export by its trainer's conventions, and patches the graph where they need it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ...adapters.bundle.manifest import Input, Manifest
from ...core.errors import PolicyError
from ...core.specs import Array, TensorSpec
from . import leapp, mlagents, recurrence, rllib, trainers
from .conventions import Roles, default_inputs, find_roles
from .flow import Flow
from .graph import Graph, Port, sources, with_outputs
from .ports import find_ports
from .session import Session

_Load = Callable[[onnx.ModelProto], Session]


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    """The file's own, unless its inputs or outputs had to be changed."""
    roles: Roles
    ports: list[Port]
    defaults: dict[str, Input]
    flow: Flow
    trainer: trainers.Trainer | None

    def action_spec(self, output: str, frame: TensorSpec) -> TensorSpec:
        return trainers.action_spec(self.flow, self.trainer, output, frame)

    def input_spec(self, port: Port) -> TensorSpec:
        return trainers.input_spec(self.flow, self.trainer, port)


def read_export(graph: Graph, manifest: Manifest, load: _Load) -> Export:
    """Raises PolicyError, with what to declare, where only the author knows."""
    flow = Flow(graph.model)
    trainer = trainers.find_trainer(flow)
    if trainer == "rllib":
        flow = rllib.at_any_batch_size(flow)
    if manifest.action.output is None:
        flow = trainers.with_joined_branches(flow, trainer)
    roles = find_roles(flow, trainer, manifest)
    feedback = [
        name for name in roles.state if name.endswith("_in") and name not in manifest.inputs
    ]
    leapp.check_starts_at_zero(graph.path, feedback)
    for key, output in roles.actions.items():
        if manifest.action.choose is None and mlagents.gives_log_probabilities(flow, output):
            model, choices = mlagents.with_choices(flow, output)
            flow, roles = Flow(model), replace(roles, actions=roles.actions | {key: choices})

    model = _without_placeholders(flow.model, roles)
    ports = find_ports(model.graph, roles.state, manifest)
    defaults = default_inputs([port.name for port in ports if port.name not in roles.state])
    frozen = _frozen_states(flow, model, roles, ports, load)
    if frozen and manifest.frozen_state is None:
        raise recurrence.frozen_error(frozen[0][0])
    if manifest.frozen_state is not None and not frozen:
        raise PolicyError("policy.toml: frozen_state does nothing, since the model has none")
    if manifest.frozen_state == "carry":
        model, added, state = recurrence.carry(model, frozen)
        ports, roles = ports + added, replace(roles, state=roles.state | state)
    return Export(model, roles, ports, defaults, flow, trainer)


def _without_placeholders(model: onnx.ModelProto, roles: Roles) -> onnx.ModelProto:
    if not roles.placeholders:
        return model
    model = with_outputs(model, roles.outputs)
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in roles.placeholders:
            del model.graph.input[index]
    return model


def _frozen_states(
    flow: Flow, model: onnx.ModelProto, roles: Roles, ports: list[Port], load: _Load
) -> list[tuple[recurrence.NodeState, Array]]:
    """The recurrent state that the export has made constant, each with what its node reads."""
    states = recurrence.constant_states(flow)
    needed = sources(model.graph, roles.outputs) if states else set[str]()
    if not (states := [state for state in states if needed.intersection(state.node.output)]):
        return []
    names = list(dict.fromkeys(state.node.input[0] for state in states))
    zeros = {port.name: np.zeros(port.shape, port.dtype) for port in ports}
    read = load(with_outputs(model, names)).run(zeros, names)
    pairs = [(state, read[state.node.input[0]]) for state in states]
    return [pair for pair in pairs if recurrence.sees_one_step(*pair)]
