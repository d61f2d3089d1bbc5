"""An action reaches the env as its space defines it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from motorpool.core import BrokenReplyError, InvalidInputError, PolicyError, UnsupportedError
from motorpool.driver.rollout import Settings, Task, evaluate
from motorpool.engine import load_policy

from ..support.action_spaces import LOGITS, SCORES, assert_is, graph
from ..support.graphs import write
from ..support.local import connection, echoing, play
from ..support.released import write_bundle

ARGMAX = 'profile.output.kind = "logits"\naction.choose = "argmax"\n'
BEST = "(float[1, 5] obs) => (int64[1] actions) { actions = ArgMax <axis = 1, keepdims = 0> (obs) }"
BEST_TWO = """(float[1, 5] obs) => (int64[1, 2] actions) { a, b = Split <axis = 1> (obs, sizes)
    i = ArgMax <axis = 1> (a)  j = ArgMax <axis = 1> (b)  actions = Concat <axis = 1> (i, j) }"""
BITS = "(float[1, 5] obs) => (float[1, 5] actions) { p = Sigmoid(obs)  actions = Round(p) }"
PROBABILITIES = "(float[1, 5] obs) => (float[1, 5] action_probs) { action_probs = Sigmoid(obs) }"
ECHO = "(float[1, 5] obs) => (float[1, 5] actions) { actions = Identity(obs) }"


@pytest.mark.parametrize(
    ("text", "space", "expected"),
    [
        (BEST, Discrete(5), 1),
        (BEST, Discrete(5, start=-2), -1),
        (BEST, Box(10, 14, (1,), np.uint8), [11]),
        (BEST, Tuple([Discrete(5, start=1)]), (2,)),
        (BEST_TWO, MultiDiscrete([3, 2], start=[-1, 5], dtype=np.int32), [0, 5]),
        (BEST_TWO, Tuple([Discrete(3), Discrete(2, start=7)]), (1, 7)),
        (BITS, MultiBinary(5), [1, 1, 0, 1, 0]),
        (LOGITS, Discrete(5, start=3), 4),
        (LOGITS, MultiDiscrete([2, 3], start=[1, 1]), [2, 2]),
        (LOGITS, MultiBinary(5), [1, 1, 0, 1, 0]),
        (LOGITS, Dict(a=Discrete(2), b=Tuple([Discrete(3)])), {"a": 1, "b": (1,)}),
        (PROBABILITIES, MultiBinary(5), [1, 1, 0, 1, 0]),
        (ECHO, Box(-1, 0.5, (5,), np.float64), [0.1, 0.5, -0.3, 0.5, -0.2]),
        (ECHO, Tuple([Box(0, 1, (2, 2)), Box(-1, 1, ())]), ([[0.1, 0.9], [0, 0.7]], -0.2)),
    ],
)
def test_every_kind_of_space_gets_its_own_values(tmp_path, text, space, expected):
    (action,) = play(load_policy(graph(tmp_path, text)), [SCORES], action_space=space)
    assert_is(space, action, expected)


@pytest.mark.parametrize(
    ("text", "space", "message"),
    [
        (BEST, Discrete(4, start=1), "chooses from 0 to 4, not from 1 to 4"),
        (BEST, Box(0, 4, (1,)), r"takes float32\[1\], but the policy gives int64"),
        (ECHO, MultiDiscrete([3, 2]), r"choose, with branches = \[3, 2\]"),
        (ECHO, Box(0, 9, (5,), int), "round = true"),
        (ECHO, Tuple([Box(0, 1, (2,)), Box(0, 1, (2,))]), r"policy gives float32\[5\]"),
        (ECHO, Dict([("b", Box(0, 1, (2,))), ("a", Box(0, 1, (3,)))]), "order used in training"),
    ],
)
def test_what_would_be_a_guess_is_refused(tmp_path, text, space, message):
    with pytest.raises(InvalidInputError, match=message):
        connection(load_policy(graph(tmp_path, text)), action_space=space)


def test_only_a_flat_output_is_folded_into_several_axes(tmp_path):
    space = Box(0, 9, (2, 3))
    (action,) = play(echoing(tmp_path, "", 6), [np.arange(6)], action_space=space)
    assert_is(space, action, [[0, 1, 2], [3, 4, 5]])
    with pytest.raises(InvalidInputError, match=r"policy gives float32\[3, 2\]"):
        connection(echoing(tmp_path, "", 3, 2), action_space=space)


def test_integers_that_arent_indices_are_neither_shifted_nor_wrapped(tmp_path):
    policy, space = echoing(tmp_path, "", 1, dtype="int64"), Box(-5, 5, (1,), np.int8)
    assert_is(space, play(policy, [[-3]], action_space=space)[0], [-3])
    with pytest.raises(BrokenReplyError, match="out of its range"):
        play(policy, [[256]], action_space=space)


def test_doubles_that_overflow_the_envs_floats_are_a_fault(tmp_path):
    policy, space = echoing(tmp_path, "", 1, dtype="double"), Box(-np.inf, np.inf, (1,))
    assert_is(space, play(policy, [[0.1]], action_space=space)[0], [0.1])
    with pytest.raises(BrokenReplyError, match="out of its range"):
        play(policy, [[1e300]], action_space=space)


def test_rounded_amounts_fill_an_integer_box(tmp_path):
    policy, space = echoing(tmp_path, "action.round = true", 3), Box(-2, 2, (3,), np.int32)
    assert_is(space, play(policy, [[-0.7, 1.4, 9]], action_space=space)[0], [-1, 1, 2])


def test_a_bundle_makes_several_choices_from_one_output(tmp_path):
    policy = echoing(tmp_path, ARGMAX + "action.branches = [2, 3]", 5)
    assert play(policy, [SCORES])[0].tolist() == [1, 1]
    space = MultiDiscrete([2, 3], start=[0, -1])
    assert_is(space, play(policy, [SCORES], action_space=space)[0], [1, 0])
    with pytest.raises(InvalidInputError, match="the policy chooses"):
        connection(policy, action_space=MultiDiscrete([3, 2]))


@pytest.mark.parametrize(
    ("declared", "message"),
    [(ARGMAX + "action.branches = [2, 2]", "add up to the 5"), ("action.branches = [5]", "choose")],
)
def test_branches_that_dont_fit_are_refused(tmp_path, declared, message):
    with pytest.raises(PolicyError, match=message):
        echoing(tmp_path, declared, 5)


def test_choices_that_matching_makes_arent_ensembled(tmp_path):
    with pytest.raises(UnsupportedError, match="can't be averaged"):
        connection(load_policy(graph(tmp_path, LOGITS)), action_space=Discrete(5), ensemble=0.0)


class Masked(gym.Env):
    """It allows one action at each step, and rewards only that."""

    observation_space, action_space = Box(-1, 1, (5,)), Discrete(5, start=10)

    def action_masks(self):
        return np.arange(5) == self.steps

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return SCORES, {}

    def step(self, action):
        self.steps += 1
        return SCORES, float(action == 9 + self.steps), self.steps == 5, False, {}


def wrapped():
    return gym.wrappers.TimeLimit(Masked(), 9)


def vectorised():
    return gym.vector.SyncVectorEnv([wrapped] * 2)


@pytest.mark.parametrize("make", [wrapped, vectorised])
def test_a_rollout_gives_the_policy_the_envs_action_masks(tmp_path, make):
    text = """(float[1, 5] obs, bool[1, 5] action_masks) => (int64[1] actions) {
        x = Where(action_masks, obs, never)  actions = ArgMax <axis = 1, keepdims = 0> (x) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text, never=np.float32(-1e8)))
    assert evaluate([Task(make)], policy, Settings(episodes=3))["mean_return"] == 5


class Strict(Masked):
    action_space = Tuple([Box(0, 1, (2,), np.float64), Box(-1, 1, (3,), np.float16)])

    def step(self, action):
        assert_is(self.action_space, action, (SCORES[:2], np.float16(SCORES[2:])))
        return SCORES, 1.0, True, False, {}


def test_a_rollout_steps_the_env_in_its_own_types(tmp_path):
    summary = evaluate([Task(Strict)], load_policy(graph(tmp_path, ECHO)), Settings(episodes=2))
    assert (summary["complete"], summary["mean_return"]) == (True, 1)


MIXED = Dict(grip=Discrete(3, start=1), move=Box(-1, 1, (2,)))


@pytest.mark.parametrize("declared", ["", "action.round = true"])
def test_one_vector_of_floats_is_never_rounded_for_a_mixed_space(tmp_path, declared):
    with pytest.raises(InvalidInputError, match="would round the continuous values too"):
        connection(echoing(tmp_path, declared, 3), action_space=MIXED)


def test_a_dict_space_takes_a_list_of_outputs(tmp_path):
    text = """(float[1, 5] obs) => (float[1, 2] move, int64[1] grip) {
        a, b = Split <axis = 1> (obs, sizes)  move = Neg(b)
        grip = ArgMax <axis = 1, keepdims = 0> (a) }"""
    bundle = write_bundle(tmp_path, graph(tmp_path, text).name, 'action.output = ["move", "grip"]')
    (action,) = play(load_policy(bundle), [SCORES], action_space=MIXED)
    assert_is(MIXED, action, {"grip": 2, "move": [-0.7, 0.2]})
