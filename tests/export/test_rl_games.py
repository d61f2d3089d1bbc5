"""rl_games' networks, traced as its export notebooks do, against its players."""

import pytest
import torch
from gymnasium.spaces import Discrete, Tuple
from rl_games.algos_torch.players import PpoPlayerContinuous, PpoPlayerDiscrete
from torch.utils._pytree import tree_leaves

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

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")

DEFAULT = {"name": "default"}
CONTINUOUS = {
    "mu_activation": "None",
    "sigma_activation": "None",
    "mu_init": DEFAULT,
    "sigma_init": {"name": "const_initializer", "val": 0},
    "fixed_sigma": True,
}


def make(actions, model, space, **network):
    layers = {"units": [16], "activation": "elu", "initializer": DEFAULT}
    env_info = {"observation_space": OBSERVATIONS, "action_space": actions, "agents": 1}
    player = (PpoPlayerContinuous if "continuous" in space else PpoPlayerDiscrete)(
        {
            "model": {"name": model},
            "network": {"name": "actor_critic", "space": space, "mlp": layers, **network},
            "config": {
                "env_name": "still",
                "env_info": env_info,
                "normalize_input": True,
                "device_name": "cpu",
            },
        }
    )
    shaken(player.model)
    player.model.running_mean_std.running_mean += 0.5
    player.reset()
    return player


def assert_as_player(player, path, **names):
    def network(seen, *state):
        inputs = {"obs": player.model.norm_obs(seen), "rnn_states": state or None}
        return tuple(
            out for out in tree_leaves(player.model.a2c_network(inputs)) if out is not None
        )

    inputs = (torch.zeros(1, 5), *(player.states or ()))
    traced = torch.jit.trace(Calling(network, _model=player.model), inputs, check_trace=False)
    export(traced, inputs, path, **names)
    observations = episode(OBSERVATIONS)
    expected = [player.get_action(torch.tensor(seen), True).numpy()[()] for seen in observations]
    assert_plays_as(path, Still(OBSERVATIONS, player.action_space), observations, expected)


@pytest.mark.parametrize("rnn", [None, "lstm", "gru"])
def test_continuous(tmp_path, rnn):
    network = {"rnn": {"name": rnn, "units": 8, "layers": 1}} if rnn else {}
    player = make(LOPSIDED, "continuous_a2c_logstd", {"continuous": CONTINUOUS}, **network)
    state = ["out_state", "hidden_state"][: len(player.states or ())]
    names = {"input_names": ["obs", *state], "output_names": ["mu", "log_std", "value", *state]}
    assert_as_player(player, tmp_path / "m.onnx", **names)


def test_discrete(tmp_path):
    player = make(Discrete(4), "discrete_a2c", {"discrete": None})
    names = {"input_names": ["obs"], "output_names": ["logits", "value"]}
    assert_as_player(player, tmp_path / "m.onnx", **names)


def test_multi_discrete(tmp_path):
    """Its logits are a list, so the second branch takes the name that was meant for the value."""
    actions = Tuple([Discrete(3), Discrete(2), Discrete(4)])
    player = make(actions, "multi_discrete_a2c", {"multi_discrete": None})
    names = {"input_names": ["obs"], "output_names": ["logits", "value"]}
    assert_as_player(player, tmp_path / "m.onnx", **names)
