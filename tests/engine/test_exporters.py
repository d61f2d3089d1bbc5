"""The conventions of each exporter family, on graphs that are none of the released files."""

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete
from scipy import stats

from motorpool.core import InvalidInputError, PolicyError
from motorpool.driver import LaneError
from motorpool.engine import load_policy

from ..support import graphs
from ..support.graphs import write
from ..support.local import act_in_lanes, assert_as_alone, connection, play
from ..support.released import write_bundle

ZERO = np.array([0])


def test_a_dynamo_lstm_is_batched_over_thousands_of_lanes(models):
    policy = assert_as_alone(models / "lstm.onnx", {"obs": [4]}, lanes=3000)
    assert policy.num_episodes == 0


def test_a_two_layer_gru_has_its_batch_on_axis_one(tmp_path):
    text = """(float[1, 3] obs, float[2, 1, 4] h_in)
        => (float[1, 4] actions, float[2, 1, 4] h_out) {
        x = Unsqueeze(obs, zero)
        h0, h1 = Split <axis = 0> (h_in)
        y0, n0 = GRU <hidden_size = 4> (x, w0, r0, "", "", h0)
        y1, n1 = GRU <hidden_size = 4> (n0, w1, r1, "", "", h1)
        h_out = Concat <axis = 0> (n0, n1)  actions = Squeeze(n1, zero) }"""
    weights = {"w0": (1, 12, 3), "r0": (1, 12, 4), "w1": (1, 12, 4), "r1": (1, 12, 4)}
    assert_as_alone(write(tmp_path / "m.onnx", text, zero=ZERO, **weights), {"obs": [3]})


def test_state_of_shape_one_one_n_may_have_its_batch_first(tmp_path):
    text = """(float[1, 4] obs, float[1, 1, 4] memory_in)
        => (float[1, 4] action, float[1, 1, 4] memory_out) {
        x = Unsqueeze(obs, one)  s = Add(x, memory_in)  memory_out = Tanh(s)
        action = Squeeze(memory_out, one) }"""
    assert_as_alone(
        write(tmp_path / "m.onnx", text, one=np.array([1])), {"obs": [4]}, action="action"
    )


def test_godot_state_passes_through(tmp_path):
    text = """(float[batch_size, 3] obs, float[batch_size] state_ins)
        => (float[batch_size, 2] output, float[batch_size] state_outs) {
        output = MatMul(obs, w)  state_outs = Identity(state_ins) }"""
    path = write(tmp_path / "m.onnx", text, w=(3, 2))
    assert_as_alone(path, {"obs": [3]}, action="output", state={"state_ins": "state_outs"})


def test_a_camera_that_is_flattened_by_a_constant_shape_is_batched(tmp_path):
    text = """(float[1, 5] obs, float[1, 3, 8, 8] front)
        => (float[1, 1] value, float[1, 2] actions) {
        c = Conv(front, kernel)  f = Reshape(c, flat)  x = Concat <axis = 1> (obs, f)
        actions = MatMul(x, w)  value = ReduceSum(x) }"""
    path = write(tmp_path / "m.onnx", text, kernel=(2, 3, 3, 3), flat=np.array([1, -1]), w=(77, 2))
    assert_as_alone(path, {"obs": [5], "front": [3, 8, 8]})


def test_attention_that_folds_the_batch_into_other_axes_is_batched(tmp_path):
    text = """(float[1, 3, 4] obs) => (float[1, 12] actions) {
        u = Transpose <perm = [1, 0, 2]> (obs)  dims = Shape(u)  end = Mod(seven, four)
        same = Slice(dims, zero, end)  t = Reshape(u, same)  rows = Reshape(t, folded)
        q = MatMul(rows, w)
        h = Reshape(q, heads)  a = Transpose <perm = [1, 0, 2]> (h)
        b = Transpose <perm = [1, 2, 0]> (h)
        s = MatMul(a, b)  p = Softmax(s)  o = MatMul(p, a)  actions = Reshape(o, flat) }"""
    shapes = {"folded": [3, 4], "heads": [3, 2, 2], "flat": [1, 12]}
    shapes |= {"zero": [0], "four": [4], "seven": [7]}
    path = write(tmp_path / "m.onnx", text, w=(4, 4), **{k: np.array(v) for k, v in shapes.items()})
    assert_as_alone(path, {"obs": [3, 4]})


def test_a_heavy_model_with_external_weights_keeps_them_when_the_file_changes(tmp_path):
    text = """(float[1, 2100] obs) => (float[1, 2100] actions) {
        x = MatMul(obs, w)  actions = Add(x, b) }"""
    path = write(tmp_path / "m.onnx", text, w=np.eye(2100, dtype=np.float32), b=(2100,))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.onnx.data")
    policy = assert_as_alone(path, {"obs": [2100]}, lanes=40)
    before = play(policy, [np.ones(2100)])
    (tmp_path / "m.onnx.data").write_bytes(bytes((tmp_path / "m.onnx.data").stat().st_size))
    np.testing.assert_array_equal(play(policy, [np.ones(2100)]), before)

    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(PolicyError, match=r"weights in 'm\.onnx\.data'"):
        load_policy(path)


def test_time_step_defaults_to_the_episodes_step(tmp_path):
    text = """(float[1, 2] obs, float[1, 1] time_step) => (float[1, 2] actions) {
        actions = Add(obs, time_step) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text))
    assert np.array(play(policy, [np.zeros(2)] * 3))[:, 0].tolist() == [0, 1, 2]
    assert play(policy, [{"obs": np.zeros(2), "time_step": 7}])[0][0] == 7


def test_ml_agents_gives_both_kinds_of_action_and_prefers_the_deterministic(tmp_path):
    text = """(float[batch, 3] obs_0, float[batch, 3] action_masks) => (float[1] version_number,
        float[batch, 3] continuous_actions, float[batch, 3] deterministic_continuous_actions,
        int64[batch, 1] deterministic_discrete_actions) {
        version_number = Identity(three)  continuous_actions = RandomNormalLike(obs_0)
        deterministic_continuous_actions = Neg(obs_0)  m = Mul(obs_0, action_masks)
        deterministic_discrete_actions = ArgMax <axis = 1> (m) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text, three=np.array([3], np.float32)))
    space = Dict(continuous_actions=Box(-2, 2, (3,)), discrete_actions=MultiDiscrete([3]))
    seen = np.array([1.0, 3.0, 2.0])
    free, masked = play(
        policy, [seen, {"obs_0": seen, "action_masks": [1, 0, 1]}], action_space=space
    )
    assert free["continuous_actions"].tolist() == [-1, -2, -2]
    assert (free["discrete_actions"].tolist(), masked["discrete_actions"].tolist()) == ([1], [2])


def test_a_lerobot_chunk_is_played_frame_by_frame(tmp_path):
    text = """(float[1, 6] state) => (float[1, 3, 2] action_chunk) {
        action_chunk = Reshape(state, s) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text, s=np.array([1, 3, 2])))
    assert policy.spec.findings["batched"]
    actions = play(policy, [np.arange(6.0) + 10 * step for step in range(4)], horizon=3)
    assert np.array(actions).tolist() == [[0, 1], [2, 3], [4, 5], [30, 31]]


@pytest.mark.parametrize(
    ("body", "distribution"),
    [
        ("n = RandomNormalLike <mean = 1.0, scale = 2.0> (obs)", stats.norm(1, 2)),
        ("n = RandomNormal <shape = [1, 2]> ()", stats.norm()),
        ("n = RandomUniformLike <low = -1.0, high = 3.0> (obs)", stats.uniform(-1, 4)),
    ],
)
def test_sampling_ops_draw_from_the_seed_and_step(tmp_path, body, distribution):
    text = f"(float[1, 2] obs) => (float[1, 2] actions) {{ {body}  actions = Add(obs, n) }}"
    policy, steps = load_policy(write(tmp_path / "m.onnx", text)), [np.zeros((2000, 2))] * 2
    assert policy.spec.findings["batched"]
    drawn = np.array(act_in_lanes(policy, steps, seeds=range(2000)))
    assert stats.kstest(drawn.ravel(), distribution.cdf).pvalue > 0.001
    assert np.abs(np.corrcoef(drawn.transpose(0, 2, 1).reshape(4, -1)) - np.eye(4)).max() < 0.1
    np.testing.assert_array_equal(play(policy, [np.zeros(2)] * 2, seed=17), drawn[:, 17])
    assert not np.array_equal(play(policy, [np.zeros(2)]), play(policy, [np.zeros(2)]))


def test_a_sampler_that_cant_be_seeded_is_reported(tmp_path):
    text = """(float[1, 3] obs) => (int32[1, 2] actions) {
        actions = Multinomial <sample_size = 2> (obs) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text))
    assert not policy.spec.reproducible
    assert "can't be seeded" in policy.spec.findings["batching"]


def test_unsettled_names_say_what_to_declare(tmp_path):
    text = """(float[1, 2] x, float[1, 3] y) => (float[1, 2] p, float[1, 3] q) {
        s = MatMul(y, w)  p = Add(x, s)  t = MatMul(x, v)  q = Add(y, t) }"""
    path = write(tmp_path / "m.onnx", text, w=(3, 2), v=(2, 3))
    with pytest.raises(
        PolicyError, match=r"(?s)'p' float32\[1, 2\].*'q' float32\[1, 3\].*\[action\]"
    ):
        load_policy(path)
    write_bundle(tmp_path, "m.onnx", 'action.output = "p"')
    (note,) = load_policy(tmp_path).spec.findings["notes"]
    write_bundle(tmp_path, "m.onnx", 'action.output = "p"\n' + note.partition("policy.toml:\n")[2])
    assert_as_alone(tmp_path, {"x": [2]}, action="p", state={"y": "q"})


def test_a_predicted_next_state_is_not_taken_for_recurrent_state(tmp_path):
    text = """(float[1, 2] state, float[1, 3] goal)
        => (float[1, 3] action, float[1, 2] next_state) {
        action = Neg(goal)  next_state = Neg(state) }"""
    assert not load_policy(write(tmp_path / "m.onnx", text)).spec.stateful


def test_an_open_size_must_be_declared(tmp_path):
    text = "(float[batch, width] obs) => (float[batch, width] actions) { actions = Neg(obs) }"
    with pytest.raises(PolicyError, match="shape = "):
        load_policy(write(tmp_path / "m.onnx", text))
    policy = load_policy(write_bundle(tmp_path, "m.onnx", "inputs.obs.shape = [3]"))
    assert play(policy, [np.ones(3)])[0].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "isn't an ONNX model"),
        (b"PK\x03\x04 a torch checkpoint", "isn't an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_model_is_named_as_such(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(PolicyError, match=message):
        load_policy(tmp_path / "m.onnx")


async def test_a_row_whose_new_state_overflows_keeps_its_old_state(tmp_path):
    text = """(float[1, 1] obs, float[1, 1] h_in) => (float[1, 1] actions, float[1, 1] h_out) {
        e = Exp(obs)  h_out = Add(h_in, e)  actions = Add(h_in, obs) }"""
    async with connection(load_policy(write(tmp_path / "m.onnx", text))).lanes(2) as lanes:
        await lanes.act(np.zeros((2, 1)))
        with pytest.raises(LaneError, match="new state holds NaN or infinity") as caught:
            await lanes.act(np.array([[1000.0], [0.0]]))
        assert caught.value.failed.tolist() == [True, False]
        assert (await lanes.act(np.zeros((2, 1)))).ravel().tolist() == [1, 2]


async def test_a_row_that_makes_the_graph_raise_fails_alone(tmp_path):
    text = "(int64[1] input) => (float[1, 2] out) { out = Gather(table, input) }"
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    async with connection(load_policy(write(tmp_path / "m.onnx", text, table=table))).lanes(
        5
    ) as lanes:
        with pytest.raises(LaneError) as caught:
            await lanes.act(np.array([0, 1, 99, 2, 0]))
    assert list(caught.value.errors) == [2]
    assert caught.value.actions[:, 0].tolist() == [0, 2, 0, 4, 0]


def test_pixels_are_never_cast_to_floats_by_guess(tmp_path):
    policy = load_policy(graphs.echo(tmp_path / "m.onnx", 3, 2, 2))
    with pytest.raises(InvalidInputError, match="range used in training"):
        play(policy, [np.zeros((3, 2, 2), np.uint8)])


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_linked_weights_are_refused_with_the_remedy(models, tmp_path, link):
    model, path = onnx.load(models / "mlp.onnx"), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    getattr(tmp_path / "m.data", link)((tmp_path / "m.data").rename(tmp_path / "blob"))
    with pytest.raises(PolicyError, match="Copy it"):
        load_policy(path)
