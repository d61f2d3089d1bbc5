"""Sample Factory's networks, under the names that its `export_onnx` gives."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, Tuple
from sample_factory.algo.utils.action_distributions import argmax_actions
from sample_factory.algo.utils.rl_utils import prepare_and_normalize_obs
from sample_factory.cfg.arguments import default_cfg
from sample_factory.model.actor_critic import create_actor_critic
from sample_factory.model.model_utils import get_rnn_size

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


@pytest.mark.parametrize(
    ("rnn", "actions"),
    [("gru", LOPSIDED), ("lstm", Discrete(4)), ("gru", Tuple([Discrete(3), Discrete(4)]))],
    ids=["gru-box", "lstm-discrete", "gru-tuple"],
)
def test_recurrent(tmp_path, monkeypatch, rnn, actions):
    monkeypatch.setattr(torch.jit, "script", lambda module: module)  # Its exporter turns that off.
    cfg = default_cfg()
    cfg.rnn_type, cfg.rnn_size, cfg.encoder_mlp_layers = rnn, 8, [16]
    network = shaken(create_actor_critic(cfg, Dict(obs=OBSERVATIONS), actions))

    def step(seen, state):
        """The body of `enjoy`'s loop, with eval_deterministic."""
        outputs = network(prepare_and_normalize_obs(network, {"obs": seen}), state)
        return argmax_actions(network.action_distribution()), outputs["new_rnn_states"]

    state = torch.zeros(1, get_rnn_size(cfg))
    path = export(
        Calling(step, actor_critic=network),
        (torch.zeros(1, 5), state),
        tmp_path / "m.onnx",
        input_names=["obs", "rnn_states"],
        output_names=["output_actions", "output_rnn_states"],
    )
    observations, expected = episode(OBSERVATIONS), []
    for seen in observations:
        action, state = step(torch.tensor(seen)[None], state)
        action = action.detach().numpy().squeeze()[()]
        expected.append(np.clip(action, actions.low, actions.high) if actions.shape else action)
    assert_plays_as(path, Still(OBSERVATIONS, actions), observations, expected)
