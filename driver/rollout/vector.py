"""A natively vectorised Gymnasium env.

It runs in waves: all lanes are reset with their seeds, and each plays one episode. What the env's
autoreset starts afterwards is never scored, so short episodes can't crowd out long ones.
"""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.nesting import flatten, to_array
from ...core.specs import Array, Tensors
from ..spaces import assemble, to_specs
from .envs import ACTION_MASKS, Envs, Stepped


class VectorEnvs(Envs):
    in_waves = True

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        self._env, self._make, self._crashed = env, make, False
        self.size = env.num_envs
        self.observation_space, self.action_space = (
            env.single_observation_space,
            env.single_action_space,
        )
        self.metadata = env.metadata
        mode = self.metadata.get("autoreset_mode")
        self._resets_itself = getattr(mode, "value", mode) != "Disabled"
        self._keys = list(to_specs(self.observation_space) or ())
        self._observations: Any = None
        self._terminal: dict[int, Any] = {}
        self._unreset = np.zeros(self.size, bool)
        self.seeded = self._honours_seeds()

    def reset(self, lanes: list[int], seeds: list[int]) -> dict[int, Exception]:
        # Spare lanes copy the first lane's seed, so they can't crash unless it does.
        every_seed = seeds + seeds[:1] * (self.size - len(seeds))
        try:
            if self._crashed:
                self.close()
                self._env, self._crashed = self._make(), False
            self._observations, _ = self._env.reset(
                seed=every_seed if self.seeded and self.size > 1 else seeds[0]
            )
        except Exception as error:
            self._crashed = True
            return dict.fromkeys(lanes, error)
        self._terminal, self._unreset = {}, np.zeros(self.size, bool)
        return {}

    def step(self, lanes: list[int], actions: Tensors) -> Stepped:
        source = np.full(self.size, lanes[0])
        source[lanes] = lanes
        stacked = assemble(
            self.action_space, {key: values[source] for key, values in actions.items()}
        )
        try:
            if self._unreset.any():
                self._env.reset(options={"reset_mask": self._unreset})
            self._observations, rewards, terminated, truncated, infos = self._env.step(stacked)
            rewards = np.asarray(rewards, np.float64).reshape(self.size)
            terminated, truncated = (
                np.asarray(flags, bool).reshape(self.size) for flags in (terminated, truncated)
            )
        except Exception as error:
            self._crashed, zeros = True, [False] * len(lanes)
            return Stepped(zeros, zeros, zeros, [{}] * len(lanes), dict.fromkeys(lanes, error))
        if not self._resets_itself:
            self._unreset = np.logical_or(terminated, truncated)
        by_lane = _by_lane(infos, lanes)
        # With same-step autoreset, the terminal observation and info are inside the info.
        self._terminal = {
            lane: info["final_obs"]
            for lane, info in zip(lanes, by_lane, strict=True)
            if "final_obs" in info
        }
        by_lane = [info.get("final_info", info) for info in by_lane]
        return Stepped(
            *(values[lanes].tolist() for values in (rewards, terminated, truncated)), infos=by_lane
        )

    def observations(self, keys: Sequence[str]) -> Tensors:
        leaves = flatten(self._observations, leaves=self._keys)
        return {key: to_array(key, leaves[key]) for key in keys}

    def observation(self, lane: int) -> Any:
        if lane in self._terminal:
            return self._terminal[lane]
        leaves = flatten(self._observations, leaves=self._keys)
        return assemble(
            self.observation_space, {key: stacked[lane] for key, stacked in leaves.items()}
        )

    def has_action_masks(self) -> bool:
        inner = getattr(self._env, "unwrapped", self._env)
        if hasattr(inner, "call"):  # Gymnasium's own, which hold an ordinary env for each lane.
            return all(inner.call("has_wrapper_attr", ACTION_MASKS))
        return hasattr(inner, ACTION_MASKS)

    def action_masks(self, lanes: list[int]) -> Sequence[Any]:
        inner = getattr(self._env, "unwrapped", self._env)
        masks = inner.call(ACTION_MASKS) if hasattr(inner, "call") else inner.action_masks()
        return [masks[lane] for lane in lanes]

    def render(self, lane: int) -> Any:
        return self._env.render()[lane]

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._env.close()

    def _honours_seeds(self) -> bool:
        """Whether each lane's start follows from its own seed. Rotating the seeds must rotate the
        first observations.
        """

        def starts(seed: list[int] | int) -> list[Array]:
            self._observations = copy.deepcopy(self._env.reset(seed=seed)[0])
            return list(self.observations(self._keys).values())

        seeds = list(range(self.size))
        try:
            first, moved = (
                starts(s if self.size > 1 else 0) for s in (seeds, seeds[1:] + seeds[:1])
            )
        except Exception:
            return False  # Many take only one seed for all lanes.
        return all(
            np.array_equal(np.roll(a, -1, axis=0), b) for a, b in zip(first, moved, strict=True)
        )


def _by_lane(infos: Mapping[str, Any], lanes: list[int]) -> list[dict[str, Any]]:
    """Undoes Gymnasium's batching of infos, in which "_key" says which lanes have "key"."""
    by_lane: list[dict[str, Any]] = [{} for _ in lanes]
    for key, values in infos.items():
        if str(key).startswith("_") and str(key)[1:] in infos:
            continue
        if isinstance(values, Mapping):
            items = _by_lane(values, lanes)
        elif getattr(values, "ndim", isinstance(values, list | tuple)) and len(values) > lanes[-1]:
            items = [values[lane] for lane in lanes]
        else:
            continue  # The entry is about the whole env, not its lanes.
        present = infos.get(f"_{key}")
        for info, lane, item in zip(by_lane, lanes, items, strict=True):
            if present is None or present[lane]:
                info[key] = item
    return by_lane
