"""A policy in several files gives what the files give when they are run one after another."""

import numpy as np
import onnx
import pytest

from motorpool.core import PolicyError
from motorpool.engine.loading import is_light
from motorpool.engine.onnx import graph

from ..support import graphs
from ..support.graphs import Alone, original, write
from ..support.joined import ENCODER, load, write_pair
from ..support.local import play

ROWS = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)


def alone(folder, name, action="actions", state=None):
    return Alone(original(folder / f"{name}.onnx"), action, state).act


def assert_same(policy, observations, expected):
    np.testing.assert_allclose(play(policy, observations), expected, rtol=0, atol=1e-5)


@pytest.fixture
def pair(tmp_path):
    return write_pair(tmp_path)


def test_an_output_feeds_the_input_of_its_name(pair):
    encode, act = alone(pair, "encoder", "latent"), alone(pair, "policy")
    policy = load(pair)
    assert ([*policy.spec.observations], policy.spec.findings["batched"]) == (
        ["history", "obs"],
        True,
    )
    seen = [{"history": row, "obs": row[:3]} for row in ROWS]
    assert_same(policy, seen, [act({"latent": encode(row), "obs": row[:3]}) for row in ROWS])
    assert is_light(str(pair), "cpu")


def test_files_that_an_exporter_named_alike_need_a_link(tmp_path):
    graphs.mlp(tmp_path / "encoder.onnx", 8, 3)
    graphs.mlp(tmp_path / "policy.onnx", 3, 2, seed=1)
    with pytest.raises(PolicyError, match=r"(?s)'encoder/actions' float\[1, 3\].*\[links\]"):
        load(tmp_path)
    encode, act = alone(tmp_path, "encoder"), alone(tmp_path, "policy")
    assert_same(load(tmp_path, 'links.obs = "actions"'), ROWS, [act(encode(row)) for row in ROWS])


def test_an_input_is_the_concatenation_of_the_encoders_input_and_output(tmp_path):
    graphs.mlp(tmp_path / "encoder.onnx", 8, 3)
    graphs.mlp(tmp_path / "policy.onnx", 11, 2, seed=1)
    encode, act = alone(tmp_path, "encoder"), alone(tmp_path, "policy")
    policy = load(tmp_path, 'links.obs = ["encoder/obs", "encoder/actions"]')
    assert policy.spec.findings["batched"]
    assert_same(policy, ROWS, [act(np.hstack([row, encode(row)])) for row in ROWS])


def test_an_input_stands_for_the_rest_of_itself(pair):
    graphs.mlp(pair / "policy.onnx", 11, 2)
    with pytest.raises(PolicyError, match="Put 'policy/obs' itself in its list"):
        load(pair, 'links.obs = "latent"')
    parts = '[[inputs.history.parts]]\nfrom = "x"\n[[inputs.obs.parts]]\nfrom = "x"\nscale = 2'
    policy = load(pair, f'links.obs = ["latent", "obs"]\n{parts}')
    encode, act = alone(pair, "encoder", "latent"), alone(pair, "policy")
    assert_same(policy, ROWS, [act(np.hstack([encode(row), 2 * row])) for row in ROWS])


def test_inputs_of_one_name_are_one_unless_they_are_declared_apart(pair):
    write(pair / "encoder.onnx", ENCODER.replace("history", "obs").replace("8", "3"), w=(3, 3))
    encode, act, rows = alone(pair, "encoder", "latent"), alone(pair, "policy"), ROWS[:, :3]
    assert_same(load(pair), rows, [act({"latent": encode(x), "obs": x}) for x in rows])
    seen = [{"encoder": {"obs": x}, "policy": {"obs": -x}} for x in rows]
    expected = [act({"latent": encode(2 * x), "obs": -x}) for x in rows]
    assert_same(load(pair, '[inputs."encoder/obs"]\nscale = 2'), seen, expected)


@pytest.mark.parametrize("recurrent", [{"encoder"}, {"policy"}, {"encoder", "policy"}], ids=str)
def test_each_file_keeps_its_own_state(tmp_path, recurrent):
    for seed, (name, sizes) in enumerate({"encoder": (8, 3), "policy": (3, 2)}.items()):
        make = graphs.lstm if name in recurrent else graphs.mlp
        make(tmp_path / f"{name}.onnx", *sizes, seed=seed)
    encode, act = alone(tmp_path, "encoder"), alone(tmp_path, "policy")
    policy = load(tmp_path, 'links.obs = "actions"')
    assert policy.spec.findings["batched"]
    assert len(policy.spec.findings["state"]) == 2 * len(recurrent)
    assert_same(policy, ROWS, [act(encode(row)) for row in ROWS])


def test_state_that_names_dont_reveal_is_declared_and_may_feed_the_policy_too(pair):
    text = """(float[1, 8] history, float[1, 3] p) => (float[1, 3] latent) {
        a = MatMul(history, w)  latent = Add(a, p) }"""
    write(pair / "encoder.onnx", text, w=(8, 3))
    encode, act = alone(pair, "encoder", "latent", {"p": "latent"}), alone(pair, "policy")
    expected = [act({"latent": encode(row), "obs": row[:3]}) for row in ROWS]
    for name, output in (("p", "latent"), ("encoder/p", "encoder/latent")):
        policy = load(pair, f'inputs."{name}".state = "{output}"')
        assert_same(policy, [{"history": row, "obs": row[:3]} for row in ROWS], expected)


def test_an_encoders_other_output_is_never_the_action(pair):
    text = """(float[1, 3] obs) => (float[1, 3] latent, float[1, 3] actions) {
        latent = Neg(obs)  actions = Abs(obs) }"""
    write(pair / "encoder.onnx", text)
    write(
        pair / "policy.onnx", "(float[1, 3] latent) => (float[1, 3] y) { y = Add(latent, latent) }"
    )
    assert_same(load(pair), ROWS[:, :3], -2 * ROWS[:, :3])


def test_an_encoders_names_dont_settle_the_policys_action(pair):
    write(pair / "encoder.onnx", ENCODER.replace("history", "input"), w=(8, 3))
    text = """(float[1, 3] latent) => (float[1, 3] p, float[1, 3] q) {
        p = Abs(latent)  q = Neg(latent) }"""
    write(pair / "policy.onnx", text)
    with pytest.raises(PolicyError, match=r"\[action\]"):
        load(pair)
    encode = alone(pair, "encoder", "latent")
    assert_same(load(pair, 'action.output = "q"'), ROWS, [-encode(row) for row in ROWS])


def test_an_older_opset_keeps_its_meaning(pair):
    """Before opset 13, Softmax took all axes from the given one together."""
    text = """(float[1, 2, 4] x) => (float[1, 8] latent) {
        a = Softmax <axis = 1> (x)  b = Unsqueeze <axes = [1]> (a)  latent = Flatten(b) }"""
    write(pair / "encoder.onnx", text, opset=11)
    write(pair / "policy.onnx", "(float[N, 8] latent) => (float[N, 8] y) { y = Neg(latent) }")
    expected = -np.exp(ROWS) / np.exp(ROWS).sum(axis=1, keepdims=True)
    assert_same(load(pair), ROWS.reshape(-1, 2, 4), expected)


def test_a_conversion_that_changes_the_results_is_refused(pair, monkeypatch):
    write(pair / "encoder.onnx", ENCODER, w=(8, 3), opset=11)
    other = onnx.load(write(pair / "other.onnx", ENCODER, w=(8, 3), seed=5))
    monkeypatch.setattr(onnx.version_converter, "convert_version", lambda *_: other)
    with pytest.raises(PolicyError, match=r"encoder\.onnx can't be converted to opset 17"):
        load(pair)


@pytest.mark.parametrize("max_inline_bytes", [0, 2**20])
def test_three_files_with_branches_and_weights_of_one_name(tmp_path, monkeypatch, max_inline_bytes):
    monkeypatch.setattr(graph, "MAX_INLINE_BYTES", max_inline_bytes)
    text = """(float[1, 40] x) => (float[1, 40] y) { a = MatMul(x, w)
        y = If(yes) <then_branch = g1 () => (float[1, 40] b) { b = Tanh(a) },
                     else_branch = g2 () => (float[1, 40] c) { c = Neg(x) }> }"""
    expected = seen = np.tile(ROWS, 5)
    for seed, name in enumerate("abc"):
        path = tmp_path / name / "m.onnx"
        write(path, text, w=(40, 40), yes=np.array(True), seed=seed, opset=16 + seed)
        expected = [*map(alone(path.parent, "m", "y"), expected)]
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    links = '[links]\n"b/m/x" = "a/m/y"\n"c/m/x" = "b/m/y"'
    policy = load(tmp_path, links, ["a/m.onnx", "b/m.onnx", "c/m.onnx"])
    assert {"a/m.data", "c/m.data"} < policy.spec.findings["profile"]["files"].keys()
    assert_same(policy, seen, expected)


@pytest.mark.parametrize(
    ("declarations", "models", "message"),
    [
        ("", ["policy.onnx", "encoder.onnx"], "in the order that they run"),
        ("", ["policy.onnx", "policy.onnx"], "twice"),
        ("", [], "model can't be"),
        ('links.obs = "latent"', ["policy.onnx"], "does nothing unless"),
        ('denoiser = {encoder = "e.onnx", steps = 1}', None, "model is one file"),
        ('links.ob = "latent"', None, "'ob' is no port.*'policy/obs'"),
        ('links.obs = "actions"', None, "'actions' is no port"),
        ('links.obs = "history"', None, r"float\[1, 3\] can't be made of 'encoder/history'"),
        ('links.obs = ["latent", "obs"]', None, "can't be made of"),
        ("inputs.latent.scale = 2", None, "may be meant for something else"),
    ],
)
def test_what_doesnt_fit_is_refused(pair, declarations, models, message):
    with pytest.raises(PolicyError, match=message):
        load(pair, declarations, ["encoder.onnx", "policy.onnx"] if models is None else models)


def test_one_declaration_cant_stand_for_two_files_state(tmp_path):
    graphs.lstm(tmp_path / "encoder.onnx", 8, 3)
    graphs.lstm(tmp_path / "policy.onnx", 3, 2)
    with pytest.raises(PolicyError, match="'encoder/h_in', 'policy/h_in'"):
        load(tmp_path, 'links.obs = "actions"\ninputs.h_in.state = "h_out"')
    with pytest.raises(PolicyError, match="'encoder/h_out', 'policy/h_out'"):
        load(tmp_path, 'links.obs = "actions"\ninputs."encoder/h_in".state = "h_out"')
