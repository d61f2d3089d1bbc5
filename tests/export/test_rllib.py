"""RLlib's PPO, through its own exporter, and as an RLModule. No Ray cluster is started."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.spaces.space_utils import unsquash_action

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

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_as_policy(folder, actions, **model):
    config = PPOConfig().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    config.training(model={"fcnet_hiddens": [16], **model})
    policy = PPOTorchPolicy(OBSERVATIONS, actions, config.to_dict())
    shaken(policy.model)
    policy.export_model(str(folder), onnx=17)
    observations, expected, state = episode(OBSERVATIONS), [], policy.get_initial_state()
    for seen in observations:
        action, state, _ = policy.compute_single_action(seen, state, explore=False)
        expected.append(unsquash_action(action, policy.action_space_struct))
    return assert_plays_as(
        folder / "model.onnx", Still(OBSERVATIONS, actions), observations, expected
    )


@pytest.mark.parametrize(
    ("actions", "model"),
    [
        pytest.param(LOPSIDED, {}, id="box"),
        pytest.param(LOPSIDED, {"free_log_std": True}, id="free-std"),
        pytest.param(Discrete(4), {}, id="discrete"),
        pytest.param(MultiDiscrete([3, 2]), {}, id="multi"),
        pytest.param(Tuple([Discrete(3), LOPSIDED]), {}, id="tuple"),
        pytest.param(Dict([("turn", Box(0, 2, (1,))), ("gear", Discrete(3))]), {}, id="dict"),
    ],
)
def test_feed_forward(tmp_path, actions, model):
    assert not assert_as_policy(tmp_path, actions, **model).spec.stateful


def test_lstm(tmp_path):
    assert_as_policy(tmp_path, LOPSIDED, use_lstm=True, lstm_cell_size=8)


def test_rl_module(tmp_path):
    sizes = DefaultModelConfig(fcnet_hiddens=[16])
    module = shaken(
        DefaultPPOTorchRLModule(
            observation_space=OBSERVATIONS, action_space=LOPSIDED, model_config=sizes
        )
    )

    def infer(seen):
        return module.forward_inference({"obs": seen})["action_dist_inputs"]

    path = export(Calling(infer, module=module), (torch.zeros(1, 5),), tmp_path / "m.onnx")
    observations, distribution = episode(OBSERVATIONS), module.get_inference_action_dist_cls()
    means = [
        distribution.from_logits(infer(torch.tensor(seen)[None])).to_deterministic().sample()
        for seen in observations
    ]
    expected = [unsquash_action(mean[0].detach().numpy(), LOPSIDED) for mean in means]
    assert_plays_as(path, Still(OBSERVATIONS, LOPSIDED), observations, expected)
