"""Compares a served export with its trainer's own player."""

import warnings

import numpy as np
import torch
from gymnasium import Env
from gymnasium.spaces import Box, flatten

from motorpool.engine import load_policy
from tests.support.local import play

OBSERVATIONS = Box(-3, 3, (5,))
LOPSIDED = Box(np.float32([-2, 0, 1]), np.float32([2, 0.5, 9]))


class Still(Env):
    """It only has spaces, which is all that a trainer needs to build a policy."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class Calling(torch.nn.Module):
    """Holds a network under the name that its trainer's guide does, and calls it as told."""

    def __init__(self, call, **networks):
        super().__init__()
        self.call = call
        for name, network in networks.items():
            self.add_module(name, network)

    def forward(self, *inputs):
        return self.call(*inputs)


def shaken(network, scale=0.3):
    """A new policy gives nearly the same action for everything, which would hide a mistake."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weights in network.parameters():
            weights.add_(torch.randn_like(weights) * scale)
    return network.eval()


def export(module, inputs, path, *, dynamo=False, **names):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), inputs, path, dynamo=dynamo, external_data=False, verbose=False, **names
        )
    return path


def episode(space, steps=12):
    space.seed(0)
    return [space.sample() for _ in range(steps)]


def assert_plays_as(path, env, observations, expected):
    """With no configuration. Gives the policy."""
    policy, space = load_policy(path), env.action_space
    served = play(policy, observations, observation_space=env.observation_space, action_space=space)
    assert all(map(space.contains, served))
    served, expected = ([flatten(space, a) for a in actions] for actions in (served, expected))
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(served, expected, rtol=1e-4, atol=1e-4)
    return policy
