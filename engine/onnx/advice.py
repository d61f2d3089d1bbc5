"""Errors and notes for what a graph doesn't reveal, such as which output is its action.

They suggest lines for policy.toml only where just one choice fits.
"""

import re
from collections.abc import Collection

from ...core.errors import PolicyError
from ...core.specs import describe
from .flow import LAYOUT_OPS, Flow
from .names import suggests_memory

_MAX_LISTED = 32


def unknown_action(flow: Flow, candidates: list[str]) -> PolicyError:
    return PolicyError(
        "the names of the outputs don't say which is the action. They are:\n"
        + _listing(flow, candidates)
        + "\nName the one that the trainer's player uses, or a list for a Dict action space, with "
        "whatever the player does to it. That goes in a policy.toml beside the file, under a line "
        'model = "FILE"; then serve the folder:\n[action]\noutput = "NAME"'
    )


def notes(flow: Flow, sent: list[str], unused: list[str], actions: Collection[str]) -> list[str]:
    """Notes on the inputs that clients must send, but which may be the model's earlier outputs."""
    fed_back = [name for name in sent if re.search(r"(prev|last).*action", name)]
    fitting = {name: _next_values(flow, name, unused) for name in sent}
    found: list[str] = []
    for name, outputs in fitting.items():
        rivals = [other for other in sent if other != name and {*fitting[other]} & {*outputs}]
        if name in fed_back:
            found.append(_previous_action(flow, name, unused, actions))
        elif len(outputs) == 1 and not rivals and flow.size(name) > 1 and len(sent) > 1:
            found.append(
                f"Clients must send {name!r}, which the unused output {outputs[0]!r} follows from "
                "and has the shape of. If it is state, put this in policy.toml:\n"
                f'[inputs."{name}"]\nstate = "{outputs[0]}"'
            )
        elif outputs and suggests_memory(name):
            found.append(_one_of(flow, name, outputs, "state"))
        elif suggests_memory(name) and _starts_a_recurrent_node(flow, name):
            found.append(
                f"Clients must send {name!r}, which is recurrent state, but no output holds its "
                "next value. Export the model again, with that as an output."
            )
    return found


def _next_values(flow: Flow, name: str, outputs: list[str]) -> list[str]:
    """The outputs that could be this input's next value. They have its shape, and depend on it and
    on another input, which a normalised copy of it wouldn't.
    """
    return [
        output
        for output in outputs
        if flow.shape(output) == flow.shape(name)
        and flow.follows(output, name)
        and len(flow.inputs_of(output)) > 1
    ]


def _previous_action(flow: Flow, name: str, unused: list[str], actions: Collection[str]) -> str:
    """Training feeds back the network's own output, which may not be the action as scaled."""
    alike = [output for output in (*actions, *unused) if flow.size(output) == flow.size(name)]
    action = next((output for output in alike if output in actions), None)
    if action is not None and not any(
        other != action and not flow.follows(other, action) and flow.inputs_of(other)
        for other in alike
    ):
        if not flow.last_ops(action, through=LAYOUT_OPS | {"Add", "Clip", "Sub"}) & {"Div", "Mul"}:
            return (
                f"Clients must send {name!r}. If it is the last step's {action!r}, put this in "
                f'policy.toml:\n[[inputs."{name}".parts]]\nprevious_action = true'
            )
        return (
            f"Clients must send {name!r}. The graph scales {action!r}, and training may have fed "
            "back its value from before that, which no output holds."
        )
    if alike:
        return _one_of(flow, name, alike, "an output of the step before")
    return f"Clients must send {name!r}, since no output has its size."


def _one_of(flow: Flow, name: str, outputs: list[str], what: str) -> str:
    return (
        f"Clients must send {name!r}. If it is {what}, only its author knows which of these "
        f'feeds it, to be named as `state` under [inputs."{name}"]:\n{_listing(flow, outputs)}'
    )


def _starts_a_recurrent_node(flow: Flow, name: str) -> bool:
    return any(name in flow.origins(v) for node in flow.recurrent_nodes for v in node.input[5:7])


def _listing(flow: Flow, outputs: list[str]) -> str:
    lines = [f"- {_facts(flow, name)}" for name in outputs[:_MAX_LISTED]]
    return "\n".join(
        lines + [f"- and {len(outputs) - len(lines)} more"] * (len(outputs) > len(lines))
    )


def _facts(flow: Flow, output: str) -> str:
    inputs = ", ".join(map(repr, flow.inputs_of(output)))
    if not inputs:
        facts = ["a constant"]
    elif flow.follows_a_layer(output):
        facts = [f"from {inputs}", f"ends in {' and '.join(sorted(flow.last_ops(output) - {''}))}"]
    else:
        facts = [f"from {inputs} through no layer"]
    later = [other for other in flow.outputs if other != output and flow.follows(other, output)]
    facts.append(f"feeds {', '.join(map(repr, later))}" if later else "feeds no other output")
    return f"{output!r} {describe(flow.dtype(output), flow.shape(output))}: {'; '.join(facts)}"
