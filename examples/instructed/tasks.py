"""Three Meta-World tasks in one scene, each with an instruction."""

import string

import gymnasium
from arm import Arm
from gymnasium.spaces import Dict, Text
from gymnasium.wrappers import TransformObservation

INSTRUCTIONS = {
    "reach-v3": "reach the goal",
    "push-v3": "push the puck",
    "pick-place-v3": "carry the puck",
}


def make(task: str, swap: int = 0) -> gymnasium.Env:
    """An env that observes `state`, as `Arm` does, and `instruction`.

    With `swap`, the instruction is that of the task so many places further down `INSTRUCTIONS`,
    wrapping round. The start and what counts as success stay those of `task`.
    """
    tasks = list(INSTRUCTIONS)
    if task not in tasks:
        raise ValueError(f"expected a task among {', '.join(tasks)}; got {task!r}")
    instruction = INSTRUCTIONS[tasks[(tasks.index(task) + swap) % len(tasks)]]
    env = Arm(task)
    text = Text(64, charset=string.ascii_lowercase + " ")
    return TransformObservation(
        env,
        lambda state: {"state": state, "instruction": instruction},
        Dict(state=env.observation_space, instruction=text),
    )
