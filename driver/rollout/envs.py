"""What the rollout loop needs of a group's envs, however they are vectorised."""

import abc
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.errors import InvalidInputError
from ...core.specs import Tensors

ACTION_MASKS = "action_masks"


@dataclass(slots=True)
class Stepped:
    """One entry for each lane that was stepped, in order."""

    rewards: Sequence[float]
    terminated: Sequence[bool]
    truncated: Sequence[bool]
    infos: Sequence[Mapping[str, Any]]
    crashes: dict[int, Exception] = field(default_factory=dict[int, Exception])
    """By lane. That lane's other entries mean nothing."""


class Envs(abc.ABC):
    size: int
    observation_space: Any
    """Of one lane."""
    action_space: Any
    metadata: Mapping[str, Any]
    in_waves: bool
    """The lanes can only be reset together, and crash together."""
    seeded: bool
    """Each episode's start follows from its own seed."""

    def halves(self) -> Sequence["Envs"]:
        """The same envs as two groups, if they can be stepped apart. Call it before any reset."""
        return [self]

    @abc.abstractmethod
    def reset(self, lanes: list[int], seeds: list[int]) -> dict[int, Exception]:
        """Returns the crashes, by lane."""

    @abc.abstractmethod
    def step(self, lanes: list[int], actions: Tensors) -> Stepped:
        """`actions` has an entry for every lane."""

    @abc.abstractmethod
    def observations(self, keys: Sequence[str]) -> Tensors:
        """An entry for every lane. Those of idle lanes mean nothing."""

    @abc.abstractmethod
    def observation(self, lane: int) -> Any:
        """What the lane's last reset or step gave: the terminal observation, at an end."""

    @abc.abstractmethod
    def has_action_masks(self) -> bool:
        """Whether the envs have a method `action_masks`, as sb3-contrib's MaskablePPO expects."""

    @abc.abstractmethod
    def action_masks(self, lanes: list[int]) -> Sequence[Any]:
        """What that method gives for each of these lanes."""

    @abc.abstractmethod
    def render(self, lane: int) -> Any: ...

    @abc.abstractmethod
    def close(self) -> None: ...


def success_of(info: Mapping[str, Any], so_far: bool | None) -> bool | None:
    """`success` counts at any step, as in Meta-World. `is_success` counts at the last, as in
    goal-conditioned envs. With neither, it stays unknown.
    """
    if info.get("success") is not None:
        return _flag(info, "success") or bool(so_far)
    return so_far if info.get("is_success") is None else _flag(info, "is_success")


def _flag(info: Mapping[str, Any], key: str) -> bool:
    value = np.asarray(info[key])
    if value.size != 1 or value.item() not in (0, 1):
        raise InvalidInputError(
            f"the env's info[{key!r}] must be a bool, 0 or 1, not {info[key]!r}"
        )
    return bool(value)


def global_randomness() -> object:
    """Changes whenever the shared generators of NumPy or Python are seeded or drawn from."""
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2], random.getstate()
