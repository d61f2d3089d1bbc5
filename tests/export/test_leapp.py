"""A LEAPP export, against LEAPP's own runtime."""

import leapp
import pytest
import torch
from gymnasium.spaces import Box
from leapp import annotate

from motorpool.core import PolicyError
from motorpool.engine import load_policy

from .players import OBSERVATIONS, Still, assert_plays_as, episode, shaken


def trace(folder, first_action):
    actor = shaken(torch.nn.Linear(8, 3))
    leapp.start(name="walk", save_path=str(folder))
    seen = annotate.input_tensors("walk", {"robot_joint_pos": torch.ones(1, 5)})
    last = annotate.state_tensors("walk", {"last_action": first_action})
    action = torch.tanh(actor(torch.cat([seen, last], dim=1)))
    annotate.update_state("walk", {"last_action": action})
    annotate.output_tensors(
        "walk",
        {"joint_pos": action * 0.25 + 1},
        static_outputs={"joint_pos_kp_gains": torch.full((1, 3), 100.0)},
        export_with="onnx-torchscript",
    )
    leapp.stop()
    leapp.compile_graph(visualize=False)
    return folder / "walk" / "walk.onnx"


def test_the_unscaled_action_is_fed_back(tmp_path):
    path = trace(tmp_path, torch.zeros(1, 3))
    runtime, observations = (
        leapp.InferenceManager(str(path.with_suffix(".yaml"))),
        episode(OBSERVATIONS),
    )
    expected = [
        runtime({"walk/robot_joint_pos": torch.tensor(seen)[None]})["walk/joint_pos"][0].numpy()
        for seen in observations
    ]
    assert_plays_as(path, Still(OBSERVATIONS, Box(-5, 5, (3,))), observations, expected)


def test_state_that_doesnt_start_at_zero_is_refused(tmp_path):
    with pytest.raises(PolicyError, match="starts 'last_action_in' at other values"):
        load_policy(trace(tmp_path, torch.ones(1, 3)))
