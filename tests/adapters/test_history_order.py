"""History can be declared newest first."""

import numpy as np
import pytest

from motorpool.core import PolicyError
from motorpool.engine import load_policy

from ..support import graphs
from ..support.local import echoing, play
from ..support.released import write_bundle

NEWEST = 'order = "newest_first"'
PART = '[[inputs.obs.parts]]\nfrom = "x"\nsize = 2\n'
STEPS = [np.array([step, -step]) for step in range(1, 8)]


@pytest.mark.parametrize(
    ("options", "second", "last"),
    [
        ("", [2, 1, 1], [7, 6, 5]),
        ('start = "zeros"', [2, 1, 0], [7, 6, 5]),
        ("stride = 2", [2, 1, 1], [7, 5, 3]),
    ],
)
def test_steps_are_reversed_and_the_values_of_each_are_not(tmp_path, options, second, last):
    actions = play(echoing(tmp_path, f"{PART}history = 3\n{NEWEST}\n{options}", 3, 2), STEPS)
    assert actions[1].tolist() == [[n, -n] for n in second]
    assert actions[-1].tolist() == [[n, -n] for n in last]


def test_each_part_has_its_own_order(tmp_path):
    policy = echoing(tmp_path, f"{PART}history = 2\n{NEWEST}\n{PART}history = 2", 8)
    assert play(policy, STEPS)[-1].tolist() == [7, -7, 6, -6, 6, -6, 7, -7]
    assert "newest first" in policy.spec.findings["plan"]["inputs"]["obs"][0]


def test_on_the_input_it_reverses_whole_steps(tmp_path):
    declared = f"[inputs.obs]\nhistory = 2\n{NEWEST}\n{PART}[[inputs.obs.parts]]\nstep = true"
    assert play(echoing(tmp_path, declared, 6), STEPS)[-1].tolist() == [7, -7, 6, 6, -6, 5]


def test_steps_that_a_chunk_skipped_take_their_places(tmp_path):
    text = """(float[1, 8] obs) => (float[1, 3, 8] action_chunk) {
        action_chunk = Expand(obs, shape) }"""
    graphs.write(tmp_path / "m.onnx", text, shape=np.array([1, 3, 8]))
    policy = load_policy(write_bundle(tmp_path, "m.onnx", f"{PART}history = 4\n{NEWEST}"))
    assert play(policy, STEPS, horizon=3)[-1][::2].tolist() == [7, 6, 5, 4]


@pytest.mark.parametrize("declared", [PART + NEWEST, f"[inputs.obs]\n{NEWEST}"])
def test_an_order_without_history_is_refused(tmp_path, declared):
    with pytest.raises(PolicyError, match="order does nothing without history"):
        echoing(tmp_path, declared, 2)
