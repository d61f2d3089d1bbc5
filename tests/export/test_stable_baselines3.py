"""Stable-Baselines3's and sb3-contrib's policies, exported as its guide shows."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import ARS, QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import DQN, PPO, SAC, TD3

from motorpool.engine import load_policy
from tests.support.local import play

from .players import (
    LOPSIDED,
    OBSERVATIONS,
    Calling,
    Still,
    assert_plays_as,
    episode,
    export,
    shaken,
)

GRID = Box(-2, 4, (2, 3))
KEYS = Dict(angle=Box(-1, 1, (2,)), gear=Discrete(3), speed=Box(-1, 1, (4,)))
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True}}


def make(algorithm, env, kind="MlpPolicy", *, policy_kwargs=None, scale=0.3, **options):
    if algorithm in (SAC, TD3, TQC, CrossQ, DQN, QRDQN):
        options["buffer_size"] = 1
    small = {"net_arch": [16], **(policy_kwargs or {})}
    model = algorithm(kind, env, policy_kwargs=small, device="cpu", seed=0, **options)
    shaken(model.policy, scale)
    return model


def acting(model):
    """The whole policy, or for the off-policy continuous algorithms their actor."""
    policy = model.policy
    if hasattr(policy, "actor"):
        options = {} if isinstance(model, TD3) else {"deterministic": True}
        return Calling(lambda seen: policy.actor(seen, **options), actor=policy.actor)
    options = {} if isinstance(model, ARS) else {"deterministic": True}
    return Calling(lambda seen: policy(seen, **options), policy=policy)


def example(model):
    return model.policy.obs_to_tensor(model.observation_space.sample())[0]


def assert_as_predict(model, env, path):
    observations, expected, state = episode(env.observation_space), [], None
    for seen in observations:
        action, state = model.predict(seen, state, deterministic=True)
        expected.append(action[()])
    return assert_plays_as(path, env, observations, expected)


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [
        pytest.param(PPO, LOPSIDED, {}, id="ppo-box"),
        pytest.param(PPO, GRID, {}, id="ppo-grid"),
        pytest.param(PPO, LOPSIDED, SQUASHED, id="ppo-sde"),
        pytest.param(PPO, Discrete(4), {}, id="ppo-discrete"),
        pytest.param(PPO, MultiDiscrete([3, 2, 4]), {}, id="ppo-multi"),
        pytest.param(PPO, MultiBinary(4), {}, id="ppo-binary"),
        pytest.param(SAC, LOPSIDED, {}, id="sac"),
        pytest.param(SAC, GRID, {}, id="sac-grid"),
        pytest.param(TD3, LOPSIDED, {}, id="td3"),
        pytest.param(TQC, LOPSIDED, {}, id="tqc"),
        pytest.param(CrossQ, LOPSIDED, {}, id="crossq"),
        pytest.param(DQN, Discrete(4), {}, id="dqn"),
        pytest.param(QRDQN, Discrete(4), {}, id="qrdqn"),
        pytest.param(ARS, LOPSIDED, {}, id="ars"),
        pytest.param(ARS, Discrete(4), {}, id="ars-discrete"),
    ],
)
def test_each_policy(tmp_path, algorithm, actions, options):
    env = Still(OBSERVATIONS, actions)
    model = make(algorithm, env, **options)
    path = export(acting(model), (example(model),), tmp_path / "m.onnx", input_names=["input"])
    assert_as_predict(model, env, path)


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [(PPO, MultiDiscrete([3, 2])), (TD3, LOPSIDED)],
    ids=["multi", "td3"],
)
def test_dynamo(tmp_path, algorithm, actions):
    env = Still(OBSERVATIONS, actions)
    model = make(algorithm, env)
    path = export(acting(model), (example(model),), tmp_path / "m.onnx", dynamo=True)
    assert_as_predict(model, env, path)


@pytest.mark.parametrize(
    "seen",
    [Discrete(6), MultiDiscrete([3, 4]), MultiBinary(5)],
    ids=lambda space: type(space).__name__,
)
def test_discrete_observations(tmp_path, seen):
    env = Still(seen, LOPSIDED)
    model = make(PPO, env)
    assert_as_predict(model, env, export(acting(model), (example(model),), tmp_path / "m.onnx"))


@pytest.mark.parametrize("dynamo", [False, True])
def test_multi_input(tmp_path, dynamo):
    env = Still(KEYS, Box(-2, 2, (1,)))
    model = make(PPO, env, "MultiInputPolicy")
    act = acting(model)
    module = Calling(lambda *seen: act(dict(zip(KEYS, seen, strict=True))), policy=model.policy)
    inputs = tuple(example(model).values())
    path = export(module, inputs, tmp_path / "m.onnx", input_names=[*KEYS], dynamo=dynamo)
    assert_as_predict(model, env, path)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((36, 40, 3), torch.float32), ((36, 40, 1), torch.uint8), ((4, 36, 40), torch.float32)],
    ids=["rgb", "grey", "stack"],
)
def test_cnn(tmp_path, shape, dtype):
    env = Still(Box(0, 255, shape, np.uint8), Box(-50, 50, (2,)))
    narrow = {"features_extractor_kwargs": {"features_dim": 16}}
    model = make(PPO, env, "CnnPolicy", policy_kwargs=narrow, scale=0.05)
    path = export(acting(model), (example(model).to(dtype),), tmp_path / "m.onnx")
    assert_as_predict(model, env, path)


@pytest.mark.parametrize(
    "actions",
    [LOPSIDED, Discrete(4), MultiDiscrete([3, 2]), MultiBinary(3)],
    ids=lambda space: type(space).__name__,
)
def test_heads_alone(tmp_path, actions):
    """The guide used to export only the layers, whose output is logits for a discrete env."""
    env = Still(OBSERVATIONS, actions)
    model = make(PPO, env)
    parts = {name: getattr(model.policy, name) for name in ("action_net", "value_net")}

    def heads(seen):
        hidden = model.policy.mlp_extractor(seen)
        return tuple(head(x) for head, x in zip(parts.values(), hidden, strict=True))

    module = Calling(heads, extractor=model.policy.mlp_extractor, **parts)
    assert_as_predict(model, env, export(module, (example(model),), tmp_path / "m.onnx"))


@pytest.mark.parametrize("layers", [1, 2])
def test_recurrent(tmp_path, layers):
    env = Still(OBSERVATIONS, LOPSIDED)
    sizes = {"lstm_hidden_size": 8, "n_lstm_layers": layers}
    model = make(RecurrentPPO, env, "MlpLstmPolicy", policy_kwargs=sizes)

    def step(seen, starts, *state):
        return model.policy(seen, RNNStates(state[:2], state[2:]), starts, deterministic=True)

    inputs = (example(model), torch.ones(1), *(torch.zeros(layers, 1, 8) for _ in range(4)))
    module, names = Calling(step, policy=model.policy), ["obs", "episode_starts"]
    path = export(module, inputs, tmp_path / "m.onnx", input_names=names)
    policy = assert_as_predict(model, env, path)
    assert len(policy.spec.findings["state"]) == 2  # The critic's isn't kept.


def test_maskable(tmp_path):
    model = make(MaskablePPO, Still(OBSERVATIONS, Discrete(4)))
    module = Calling(lambda seen, masks: model.policy(seen, True, masks), policy=model.policy)
    inputs, names = (example(model), torch.ones(1, 4, dtype=torch.bool)), ["obs", "action_masks"]
    policy = load_policy(export(module, inputs, tmp_path / "m.onnx", input_names=names))
    steps = [
        {"obs": seen, "action_masks": np.arange(4) % 2 == step % 2}
        for step, seen in enumerate(episode(OBSERVATIONS))
    ]
    assert play(policy, steps, action_space=Discrete(4)) == [
        model.predict(step["obs"], action_masks=step["action_masks"], deterministic=True)[0]
        for step in steps
    ]
