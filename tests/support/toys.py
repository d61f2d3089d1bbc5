"""Toy envs and Python policies, named as module:factory by the tests."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from motorpool.core import Prediction, RuntimeModel


class Walk(gymnasium.Env):
    """Its length, start and success follow from its seed, and its return from every action.

    `trouble` strikes at step 3 of the seeds in `troubled`: every time, or just once if `once` names
    a folder in which to note that it has.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(
        self,
        step_s=0.0,
        limit=2.0,
        trouble=None,
        troubled=(),
        once=None,
        label=None,
        render_mode=None,
    ):
        self.action_space = spaces.Box(-limit, limit, (2,), np.float32)
        self._step_s, self._trouble, self._troubled, self._once = step_s, trouble, troubled, once
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seed, self._steps, self._length = seed, 0, self.np_random.integers(5, 25)
        self._state = self.np_random.normal(size=4)
        if self._trouble == "reset" and seed in self._troubled:
            raise RuntimeError("no scene")
        return self._state, {}

    def step(self, action):
        if self._step_s:
            time.sleep(self._step_s)
        self._steps += 1
        self._state = np.sin(3 * self._state + np.tile(action, 2))
        reward, done = float(self._state.sum()), bool(self._steps == self._length)
        if self._steps == 3 and self._seed in self._troubled and self._strikes():
            if self._trouble == "raise":
                raise RuntimeError("the physics diverged")
            if self._trouble == "outage":
                raise ConnectionError("the simulator is down")
            if self._trouble == "hang":
                time.sleep(600)
            if self._trouble == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self._trouble == "nan":
                self._state = self._state * np.nan
            if self._trouble == "reward":
                reward = np.inf
        info = {"is_success": bool(self._length % 3)} if done else {}
        return self._state, reward, done, False, info

    def render(self):
        return np.full((33, 48, 3), self._steps * 10, np.uint8)

    def _strikes(self):
        if self._once is None:
            return True
        note = Path(self._once, str(self._seed))
        return not note.exists() and not note.touch()


def vector_walk(num_envs, mode="NextStep", render_mode=None, **options):
    make = [lambda: Walk(render_mode=render_mode, **options)] * num_envs
    return SyncVectorEnv(make, autoreset_mode=AutoresetMode(mode))


class Kitchen(gymnasium.Env):
    """Nested and text observations, and a nested action."""

    observation_space = spaces.Dict(
        arms=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)]),
        instruction=spaces.Text(40),
    )
    action_space = spaces.Dict(
        move=spaces.Box(-1, 1, (2,)),
        tools=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._text = 0, f"fetch <b>{seed}</b>"
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._steps += 1
        reward = float(action["move"].sum() + action["tools"][0])
        return self._observe(), reward, False, self._steps == 4, {"success": self._steps == 2}

    def _observe(self):
        position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"arms": (position, self._steps % 3), "instruction": self._text}


def doubler():
    return lambda observations: 2 * observations[:, :2]


def noisy():
    """It samples from a generator of its own."""
    generator = np.random.default_rng()
    return lambda x: np.tanh(x[:, :2]) + generator.normal(size=(len(x), 2))


def obedient():
    """Its first number is how long to sleep, and its second how to misbehave."""

    def act(observations):
        time.sleep(observations[:, 0].max())
        wishes, actions = observations[:, 1], observations[:, 2:] * 1.0
        if (wishes == 1).any():
            raise RuntimeError("secret detail\nsecond line")
        if (wishes == 2).any():
            return actions[1:]
        actions[wishes == 3] = np.nan
        return actions

    return act


def steady():
    """It takes 1 ms a row, and no CPU."""

    def act(observations):
        time.sleep(0.001 * len(observations))
        return observations[:, :2]

    return act


def slow_chunks():
    """It takes 20 ms a call."""

    def act(observations):
        time.sleep(0.02)
        return {"action_chunk": np.repeat(observations[:, None, :2], 16, axis=1)}

    return act


def accumulator():
    return lambda inputs: {
        "action": inputs["obs"] + inputs["total"],
        "sum": inputs["obs"] + inputs["total"],
    }


def gated():
    """It waits for the file $GATE, gives each row its x, and notes the xs of its last call."""
    gate = Path(os.environ["GATE"])

    def model(observations):
        gate.with_suffix(".waiting").touch()
        while not gate.exists():
            time.sleep(0.005)
        np.save(gate.with_suffix(".npy"), observations["x"])
        return observations["x"]

    return model


class Hoarder(RuntimeModel):
    """It keeps the first request that it gets, and answers all from that."""

    first = None

    async def predict(self, request):
        self.first = self.first or request
        return Prediction({"": self.first.observations[""][:, :1]})
