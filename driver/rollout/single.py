"""Ordinary Gymnasium envs, one to a lane."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.errors import InvalidInputError
from ...core.nesting import flatten, to_array
from ...core.specs import UNNAMED, Tensors
from ..spaces import assemble
from .envs import ACTION_MASKS, Envs, Stepped


class SingleEnvs(Envs):
    in_waves = False
    seeded = True

    def __init__(self, envs: list[Any], make: Callable[[], Any]) -> None:
        """`make` replaces an env that has crashed, since its state can't be trusted."""
        self._envs, self._make = envs, make
        self._crashed: set[int] = set()
        self._observations: list[Any] = [None] * len(envs)
        self.size = len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self.metadata = getattr(envs[0], "metadata", {})

    def halves(self) -> Sequence[Envs]:
        return [SingleEnvs(self._envs[i::2], self._make) for i in range(min(2, self.size))]

    def reset(self, lanes: list[int], seeds: list[int]) -> dict[int, Exception]:
        crashes: dict[int, Exception] = {}
        for lane, seed in zip(lanes, seeds, strict=True):
            try:
                if lane in self._crashed:
                    _close(self._envs[lane])
                    self._envs[lane] = self._make()
                    self._crashed.remove(lane)
                self._observations[lane], _ = self._envs[lane].reset(seed=seed)
            except Exception as error:
                crashes[lane] = error
        self._crashed |= crashes.keys()
        if any(seen is None for seen in self._observations):  # Idle lanes need a value to stack.
            stand_in = next((seen for seen in self._observations if seen is not None), None)
            self._observations = [stand_in if seen is None else seen for seen in self._observations]
        return crashes

    def step(self, lanes: list[int], actions: Tensors) -> Stepped:
        envs, observations, bare = self._envs, self._observations, actions.get(UNNAMED)
        outcomes: list[Sequence[Any]] = []
        crashes: dict[int, Exception] = {}
        for lane in lanes:
            if bare is not None:
                action = bare[lane]
            else:
                action = assemble(self.action_space, {key: v[lane] for key, v in actions.items()})
            try:
                returned = envs[lane].step(action)
            except Exception as error:
                crashes[lane], returned = error, (observations[lane], 0.0, False, False, {})
            try:
                observations[lane], reward, terminated, truncated, info = returned
                reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
            except (TypeError, ValueError) as error:
                raise InvalidInputError(
                    "the env's step must return an observation, one reward, terminated, truncated "
                    f"and info, as in Gymnasium: {error}"
                ) from None
            outcomes.append((reward, terminated, truncated, info))
        self._crashed |= crashes.keys()
        rewards, terminations, truncations, infos = zip(*outcomes, strict=True)
        return Stepped(rewards, terminations, truncations, infos, crashes)

    def observations(self, keys: Sequence[str]) -> Tensors:
        if keys == [UNNAMED]:
            return {UNNAMED: to_array(UNNAMED, self._observations)}
        leaves = [flatten(observation, leaves=keys) for observation in self._observations]
        try:
            return {key: to_array(key, [lane[key] for lane in leaves]) for key in keys}
        except KeyError as error:
            raise InvalidInputError(
                f"the env's observation lacks {error}, which its space has"
            ) from None

    def observation(self, lane: int) -> Any:
        return self._observations[lane]

    def has_action_masks(self) -> bool:
        return _masker(self._envs[0]) is not None

    def action_masks(self, lanes: list[int]) -> Sequence[Any]:
        return [_masker(self._envs[lane])() for lane in lanes]

    def render(self, lane: int) -> Any:
        return self._envs[lane].render()

    def close(self) -> None:
        for env in self._envs:
            _close(env)


def _masker(env: Any) -> Any:
    """A Gymnasium wrapper doesn't pass on the methods of what it wraps."""
    try:
        return getattr(env, ACTION_MASKS, None) or env.get_wrapper_attr(ACTION_MASKS)
    except AttributeError:
        return None


def _close(env: Any) -> None:
    with contextlib.suppress(Exception):
        env.close()
