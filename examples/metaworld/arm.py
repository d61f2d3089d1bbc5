"""Meta-World's pick-place task, with starts that a seed determines."""

from typing import Any

import gymnasium
import numpy as np
from metaworld.envs import SawyerPickPlaceEnvV3


class PickPlace(SawyerPickPlaceEnvV3):
    """Carry a puck to a goal. An episode terminates on success and truncates at 500 steps.

    An observation has 39 values: hand position (0-2), gripper opening (3), puck position (4-6)
    and quaternion (7-10), zeros (11-17), those 18 one step ago (18-35), goal position (36-38).
    An action has 4, each in [-1, 1]: the hand's displacement in centimetres, and the grip.
    """

    def __init__(self) -> None:
        super().__init__()
        # Draw each start from `np_random`. Meta-World would replay a fixed task's start.
        self._set_task_called = True
        self._freeze_rand_vec = False
        self.seeded_rand_vec = True
        # The space was cached while the goal was hidden, and would clip the goal to zero.
        self._partially_observable = False
        del self.sawyer_observation_space
        self.observation_space = self.sawyer_observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode. With a seed, nothing in it depends on earlier episodes."""
        # Meta-World's reset drops its seed, so the generator is seeded first.
        gymnasium.Env.reset(self, seed=seed)
        observation, info = super().reset()
        return observation, info | {"success": False}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, _, truncated, info = super().step(action)
        success = bool(info["success"])
        return observation, float(reward), success, truncated, info | {"success": success}


def make() -> gymnasium.Env:
    return PickPlace()
