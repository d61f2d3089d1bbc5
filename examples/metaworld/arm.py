"""Meta-World's tasks with a puck and a goal, with starts that a seed determines."""

from collections.abc import Callable
from typing import Any

import gymnasium
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

FRAME = [0, 1, 2, 3, 4, 5, 6, 36, 37, 38]  # hand position, gripper, puck position, goal
FIRST_TRAINING_SEED = 100_000  # Lower seeds are left for evaluation.
_PHYSICS = mujoco.mjtState.mjSTATE_INTEGRATION


class Arm(gymnasium.Wrapper):
    """One task. An episode terminates on success and truncates at 500 steps.

    An observation has 39 values: hand position (0-2), gripper opening (3), puck position (4-6)
    and quaternion (7-10), zeros (11-17), those 18 one step ago (18-35), goal position (36-38).
    An action has 4, each in [-1, 1]: the hand's displacement in centimetres, and the grip.
    """

    def __init__(self, task: str) -> None:
        env = ALL_V3_ENVIRONMENTS[task]()
        # Draw each start from `np_random`. Meta-World would replay a fixed task's start.
        env._set_task_called = True
        env._freeze_rand_vec = False
        env.seeded_rand_vec = True
        # The space was cached while the goal was hidden, and would clip the goal to zero.
        env._partially_observable = False
        del env.sawyer_observation_space
        env.observation_space = env.sawyer_observation_space
        super().__init__(env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode. With a seed, nothing in it depends on earlier episodes."""
        # Meta-World's reset drops its seed, so the generator is seeded first.
        gymnasium.Env.reset(self.env, seed=seed)
        observation, info = self.env.reset()
        return observation, info | {"success": False}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, _, truncated, info = self.env.step(action)
        success = bool(info["success"])
        return observation, float(reward), success, truncated, info | {"success": success}

    def rehearse(
        self, expert: Callable[[np.ndarray], np.ndarray], observation: np.ndarray, num_frames: int
    ) -> np.ndarray:
        """Return the chunk that an expert would play from here, and rewind the physics."""
        env = self.env
        physics = np.empty(mujoco.mj_stateSize(env.model, _PHYSICS))
        mujoco.mj_getState(env.model, env.data, physics, _PHYSICS)
        chunk = [expert(observation).clip(-1, 1)]
        while len(chunk) < num_frames:
            observation, *_ = env.step(chunk[-1])
            chunk.append(expert(observation).clip(-1, 1))
        mujoco.mj_setState(env.model, env.data, physics, _PHYSICS)
        env.curr_path_length -= num_frames - 1
        return np.array(chunk, np.float32)


def make() -> Arm:
    return Arm("pick-place-v3")
