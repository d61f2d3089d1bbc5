"""What trainers write, on small graphs. tests/export has the trainers themselves."""

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from scipy import special, stats

from motorpool.core import InvalidInputError, PolicyError
from motorpool.engine import load_policy

from ..support.graphs import Alone, original, write
from ..support.local import act_in_lanes, connection, play
from ..support.released import write_bundle

ZERO = np.array([0])
STEPS = list(np.random.default_rng(0).normal(size=(4, 3)))


def heads(folder, inputs, outputs):
    """Each output is a layer of its own over all the inputs. They are given with their sizes."""
    ins = ", ".join(f'float[1, 4] "{name}"' for name in inputs)
    outs = ", ".join(f'float[1, {size}] "{name}"' for name, size in outputs.items())
    layers = " ".join(f'"{name}" = MatMul(x, w{i})' for i, name in enumerate(outputs))
    summed = ", ".join(f'"{name}"' for name in inputs)
    weights = {f"w{i}": (4, size) for i, size in enumerate(outputs.values())}
    return write(
        folder / "m.onnx", f"({ins}) => ({outs}) {{ x = Sum({summed}) {layers} }}", **weights
    )


def notes(folder, declared=""):
    return "\n".join(load_policy(write_bundle(folder, "m.onnx", declared)).spec.findings["notes"])


@pytest.mark.parametrize(
    ("inputs", "outputs", "action", "state"),
    [
        (
            ["obs", "out_state.1", "hidden_state.1"],
            {"mu": 2, "log_std": 2, "value": 1, "out_state": 4, "hidden_state": 4},
            "mu",
            {"out_state.1": "out_state", "hidden_state.1": "hidden_state"},
        ),
        (
            ["obs", "rnn_states"],
            {"output_actions": 2, "output_rnn_states": 4},
            "output_actions",
            {"rnn_states": "output_rnn_states"},
        ),
        (
            ["joint_pos", "last_action_in", "phase_in"],
            {"last_action_out": 4, "target": 4, "phase_out": 4},
            "target",
            {"last_action_in": "last_action_out", "phase_in": "phase_out"},
        ),
        (["a", "b"], {"view": 2, "linear_4": 1, "sum_1": 1}, "view", {}),
        (["input.1"], {"31": 2, "34": 1}, "31", {}),
        (["input"], {"value": 1, "policy": 1}, "policy", {}),
        (["state"], {"action_mean": 2, "action_std": 2, "state_value": 1}, "action_mean", {}),
    ],
)
def test_names_that_settle_the_roles(tmp_path, inputs, outputs, action, state):
    found = load_policy(heads(tmp_path, inputs, outputs)).spec.findings
    assert (found["action_outputs"], found["state"]) == ([action], state)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        pytest.param(["obs"], {"mu": 2, "log_std": 2}, id="SAC's tanh may be missing"),
        pytest.param(["obs"], {"logits": 3, "value": 2}, id="the value is a branch"),
        pytest.param(["obs"], {"features": 8, "value": 1}, id="no actor"),
        pytest.param(["obs"], {"linear_1": 1, "linear_2": 1}, id="either is the value"),
        pytest.param(["obs"], {"linear_1": 2, "linear_2": 2}, id="neither is the value"),
        pytest.param(["q", "joint_pos_in"], {"joint_pos_out": 4, "grip": 1}, id="not state"),
    ],
)
def test_names_that_dont_are_refused_with_every_candidate(tmp_path, inputs, outputs):
    with pytest.raises(PolicyError) as caught:
        load_policy(heads(tmp_path, inputs, outputs))
    for name, size in outputs.items():
        assert f"'{name}' float32[1, {size}]: from" in str(caught.value)
        assert f'output = "{name}"' not in str(caught.value)


def test_generated_names_get_the_graphs_facts_and_only_sound_advice(tmp_path):
    text = """(float[1, 7] policy, float[1, 4] adapt_hx) => (float[1, 7] div, float[1, 4] linear_1,
        float[1, 4] add, {} float[1, 2] linear_2) {{ div = Div(policy, two)
        linear_1 = MatMul(div, a)  add = Add(linear_1, adapt_hx)  tanh = Tanh(add)
        linear_2 = MatMul(tanh, b) }}"""
    weights, named = {"two": np.float32(2), "a": (7, 4), "b": (4, 2)}, 'action.output = "linear_2"'
    with pytest.raises(PolicyError, match=r"'div' float32\[1, 7\]: from 'policy' through no layer"):
        load_policy(write(tmp_path / "m.onnx", text.format(""), **weights))
    assert notes(tmp_path, named).endswith('[inputs."adapt_hx"]\nstate = "add"')
    assert "div" not in notes(tmp_path, named)

    write(tmp_path / "m.onnx", text.format("float[1, 4] tanh,"), **weights)
    undecided = notes(tmp_path, named)
    assert "- 'add' float32[1, 4]" in undecided
    assert "- 'tanh' float32[1, 4]" in undecided
    assert "state = " not in undecided


@pytest.mark.parametrize("others", ["", ", float[1, 2] raw"])
def test_a_scaled_action_is_never_offered_as_the_previous_action(tmp_path, others):
    text = f"""(float[1, 2] obs, float[1, 2] last_action) => (float[1, 2] actions{others}) {{
        raw = Add(obs, last_action)  actions = Mul(raw, scale) }}"""
    write(tmp_path / "m.onnx", text, scale=np.float32(0.25))
    assert "Clients must send 'last_action'" in notes(tmp_path)
    assert "previous_action = true" not in notes(tmp_path)


def test_rl_games_is_clamped_and_stretched_unless_declared_otherwise(tmp_path):
    text = """(float[1, 2] obs) => (float[1, 2] mu, float[1, 2] log_std, float[1, 1] value) {
        mu = Identity(obs)  log_std = Neg(obs)  value = ReduceSum(obs) }"""
    policy, seen = load_policy(write(tmp_path / "m.onnx", text)), [[0.5, -3]]
    unbounded = Box(-np.inf, np.inf, (2,))
    assert play(policy, seen, action_space=Box(0, 4, (2,)))[0].tolist() == [3, 0]
    assert play(policy, seen)[0].tolist() == [0.5, -1]
    with pytest.raises(InvalidInputError, match="scale = 1 if"):
        connection(policy, action_space=unbounded)
    declared = load_policy(write_bundle(tmp_path, "m.onnx", "action.scale = 1"))
    assert play(declared, seen, action_space=unbounded)[0].tolist() == [0.5, -3]


@pytest.mark.parametrize(("flag", "kind"), [("episode_starts", "float"), ("is_init", "bool")])
def test_a_start_flag_is_set_at_the_first_step_only(tmp_path, flag, kind):
    text = f"""(float[1, 1] obs, {kind}[1, 1] {flag}) => (float[1, 1] actions) {{
        first = Cast <to = 1> ({flag})  actions = Add(obs, first) }}"""
    sent = {"obs": [0.0], flag: [True]}
    actions = play(load_policy(write(tmp_path / "m.onnx", text)), [[0.0], [0.0], sent, [0.0]])
    assert np.ravel(actions).tolist() == [1, 0, 1, 0]


def test_state_counts_only_if_it_reaches_the_action_at_some_step(tmp_path):
    text = """(float[1, 1] obs, float[1, 1] h_in, float[1, 1] c_in, float[1] state_ins)
        => (float[1, 1] output, float[1, 1] h_out, float[1, 1] c_out, float[1] state_outs) {
        output = Neg(h_in)  h_out = Neg(c_in)  c_out = Neg(obs)
        state_outs = Identity(state_ins) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text))
    assert policy.spec.findings["state"] == {"h_in": "h_out", "c_in": "c_out"}
    assert np.ravel(play(policy, [[1.0], [2.0], [3.0]])).tolist() == [0, 0, -1]


def lstm(path, inputs="", outputs="", initial="", **state):
    text = f"""(float[1, 3] obs{inputs}) => (float[1, 4] actions{outputs}) {{
        x = Unsqueeze(obs, zero)  y, p, q = LSTM <hidden_size = 4> (x, w, r{initial})
        actions = Squeeze(p, zero) }}"""
    return write(path, text, zero=ZERO, w=(1, 16, 3), r=(1, 16, 4), **state)


@pytest.fixture
def remembering(tmp_path):
    """An LSTM whose names say nothing, and whose outputs aren't in its inputs' order."""
    inputs, outputs = ", float[1, 1, 4] a, float[1, 1, 4] b", ", float[1, 1, 4] q, float[1, 1, 4] p"
    path = lstm(tmp_path / "whole.onnx", inputs, outputs, ', "", "", a, b')
    alone = Alone(original(path), state={"a": "p", "b": "q"})
    return path, [alone.act(seen) for seen in STEPS]


def test_state_is_paired_by_its_wiring(remembering):
    path, expected = remembering
    np.testing.assert_allclose(play(load_policy(path), STEPS), expected, atol=1e-6)


@pytest.mark.parametrize("initial", ["", ', "", "", h0, h0'])
def test_frozen_state_is_refused_until_declared(tmp_path, remembering, initial):
    path = lstm(tmp_path / "m.onnx", initial=initial, h0=np.zeros((1, 1, 4), "f4"))
    with pytest.raises(PolicyError, match="can't remember"):
        load_policy(path)
    carried = load_policy(write_bundle(tmp_path, "m.onnx", 'frozen_state = "carry"'))
    assert carried.spec.findings["batched"]
    np.testing.assert_allclose(play(carried, STEPS), remembering[1], atol=1e-6)
    kept = load_policy(write_bundle(tmp_path, "m.onnx", 'frozen_state = "keep"'))
    np.testing.assert_allclose(play(kept, STEPS[:1] * 2), remembering[1][:1] * 2, atol=1e-6)


def test_an_lstm_over_a_whole_history_isnt_frozen(tmp_path):
    text = """(float[1, 5, 3] obs) => (float[1, 4] actions) { x = Transpose <perm = [1, 0, 2]> (obs)
        y, h = LSTM <hidden_size = 4> (x, w, r)  actions = Squeeze(h, zero) }"""
    path = write(tmp_path / "m.onnx", text, zero=ZERO, w=(1, 16, 3), r=(1, 16, 4))
    assert not load_policy(path).spec.stateful
    with pytest.raises(PolicyError, match="frozen_state does nothing"):
        load_policy(write_bundle(tmp_path, "m.onnx", 'frozen_state = "carry"'))


def ml_agents_2(folder, last):
    text = f"""(float[batch, 5] vector_observation)
        => (float[1] version_number, float[batch, 5] discrete_actions) {{
        a, b = Split <axis = 1> (vector_observation, sizes)  p = {last}(a)  q = {last}(b)
        discrete_actions = Concat <axis = 1> (p, q)  version_number = Identity(two) }}"""
    return write(folder / "m.onnx", text, sizes=np.array([3, 2]), two=np.float32([2]))


@pytest.mark.parametrize("last", ["LogSoftmax", "Identity"])
def test_ml_agents_version_2_is_sampled_branch_by_branch(tmp_path, last):
    path, logits = ml_agents_2(tmp_path, last), np.array([0, 1, -1, 2, 0.5])
    if last == "Identity":
        with pytest.raises(PolicyError, match="holds log-probabilities") as caught:
            load_policy(path)
        advice = str(caught.value).partition("sizes:\n")[2].replace("SIZE, ...", "3, 2")
        path = write_bundle(tmp_path, "m.onnx", advice)
    policy = load_policy(path)
    (drawn,) = act_in_lanes(policy, [np.tile(logits, (2000, 1))], seeds=range(2000))
    chances = np.outer(special.softmax(logits[:3]), special.softmax(logits[3:])).ravel()
    assert stats.chisquare(np.bincount(drawn @ [2, 1]), 2000 * chances).pvalue > 0.001
    (alone,) = play(policy, [logits], seed=7, action_space=MultiDiscrete([3, 2]))
    assert alone.tolist() == drawn[7].tolist()
