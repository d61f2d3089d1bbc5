"""Batching by rule: each row gets what the file gives it alone, or the graph runs row by row."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from motorpool.core import PolicyError
from motorpool.engine import load_policy
from motorpool.engine.onnx import vmap as batching
from motorpool.engine.onnx.vmap import vmap

from ..support import graphs
from ..support.graphs import original, write
from ..support.local import act_in_lanes, assert_as_alone
from ..support.random_graphs import RandomGraph, plain_session
from ..support.released import write_bundle


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_random_graphs_give_each_row_what_it_gets_alone(first_seed):
    for seed in range(first_seed, first_seed + 100):
        graph, rng = RandomGraph(seed), np.random.default_rng(seed)
        single, count = plain_session(graph.model()), int(rng.choice([1, 2, 3, 5]))
        batch = {k: rng.normal(size=(count, *s)).astype("f4") for k, s in graph.inputs.items()}
        rows = [{key: values[row, ...] for key, values in batch.items()} for row in range(count)]

        def run(model, row=rows[0]):
            names = [value.name for value in model.graph.output]
            return dict(zip(names, plain_session(model).run(names, row), strict=True))

        batched = plain_session(vmap(graph.model(), graph.inputs, run))
        alone = zip(*(single.run(graph.outputs, row) for row in rows), strict=True)
        for name, got, expected in zip(
            graph.outputs, batched.run(graph.outputs, batch), alone, strict=True
        ):
            np.testing.assert_allclose(
                got.reshape(count, -1),
                np.reshape(expected, (count, -1)),
                1e-4,
                1e-4,
                err_msg=f"{seed}: {name}",
            )


@pytest.mark.parametrize("batch", ["1", "N"])
@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(obs)  actions = Sub(obs, m)",
        "m = ReduceMax(obs)  s = Max(m, high)  actions = Div(obs, s)",
        "actions = Softmax <axis = 0> (obs)",
        "x = Concat <axis = 0> (obs, extra)  actions = ReduceMax <axes = [0]> (x)",
        "s = Shape(obs)  n = ReduceProd(s)  f = Cast <to = 1> (n)  actions = Div(obs, f)",
        "x = Identity(extra)  actions = Neg(x)",
    ],
)
def test_an_op_that_would_mix_rows_is_applied_to_each_apart(tmp_path, body, batch):
    text = f"(float[{batch}, 3] obs) => (float[{batch}, 3] actions) {{ {body} }}"
    assert_as_alone(
        write(tmp_path / "m.onnx", text, extra=(1, 3), high=np.float32(1)), {"obs": [3]}
    )


def test_inputs_with_no_batch_axis_are_batched(tmp_path):
    text = """(float[6] obs, float gain, float[2, 2] h_in)
        => (float[4] actions, float[2, 2] h_out) {
        x = MatMul(w, obs)  y = Mul(x, gain)  z = Reshape(y, square)  t = Transpose(h_in)
        h_out = Add(z, t)  actions = Reshape(h_out, flat) }"""
    path = write(tmp_path / "m.onnx", text, w=(4, 6), square=[2, 2], flat=[4])
    assert_as_alone(path, {"obs": [6], "gain": []})


def test_a_branch_on_a_shape_is_settled(tmp_path):
    text = """(float[1, 3] obs) => (float[1, 3] actions) {
        seen = Tanh(obs)  size = Size(seen)  one_row = Equal(size, three)
        actions = If(one_row) <
            then_branch = a () => (float[1, 3] x) <float two = {2}> { x = Mul(seen, two) },
            else_branch = b () => (float[1, 3] y) { y = Neg(seen) }> }"""
    assert_as_alone(write(tmp_path / "m.onnx", text, three=np.int64(3)), {"obs": [3]})


def test_a_branch_on_a_value_runs_row_by_row_and_is_named(tmp_path):
    text = """(float[N, 3] obs) => (float[N, 3] actions) {
        most = ReduceMax <keepdims = 0> (obs)  large = Greater(most, limit)
        [guard] actions = If(large) <
            then_branch = a () => (float[N, 3] x) { x = Neg(obs) },
            else_branch = b () => (float[N, 3] y) { y = Abs(obs) }> }"""
    path = write(tmp_path / "m.onnx", text, limit=np.float32(1))
    policy = assert_as_alone(path, {"obs": [3]}, batched=False)
    assert policy.spec.findings["batching"] == "there is no rule for batching its If 'guard'"


def test_a_scale_that_is_taken_from_the_data_is_never_taken_over_a_batch(tmp_path):
    text = """(float[N, 4] obs) => (int64[N] actions) {
        x = Clip(obs, low, high)  y = MatMul(x, w)
        actions = ArgMax <axis = 1, keepdims = 0> (y) }"""
    write(tmp_path / "f32.onnx", text, low=np.float32(-10), high=np.float32(10), w=(4, 5))
    quantize_dynamic(tmp_path / "f32.onnx", path := tmp_path / "int8.onnx")
    policy, session = load_policy(path), original(path)
    assert "DynamicQuantizeLinear" in policy.spec.findings["batching"]
    rng = np.random.default_rng(0)
    seen = (rng.normal(size=(500, 4)) * rng.choice([0.01, 10], (500, 1))).astype(np.float32)
    alone = [session.run(None, {"obs": row[None]})[0][0] for row in seen]
    assert act_in_lanes(policy, [seen])[0].tolist() == alone


FIXED = {
    "plain": "actions = MatMul(obs, w)",
    "constant shapes": """x = Reshape(obs, cube)  y = Softmax(x)
        z = Reshape(y, flat)  actions = MatMul(z, w)""",
    "a constant for each env": "x = Add(obs, same)  actions = MatMul(x, w)",
}


def fixed(folder, body):
    text = f"(float[5, 6] obs) => (float[5, 2] actions) {{ {body} }}"
    same = np.tile(np.arange(6, dtype=np.float32), (5, 1))
    return write(folder / "m.onnx", text, w=(6, 2), cube=[5, 2, 3], flat=[5, -1], same=same)


@pytest.mark.parametrize("declared", ["", "inputs.obs.shape = [6]"])
@pytest.mark.parametrize("name", FIXED)
def test_a_file_that_is_fixed_at_a_batch_of_n_takes_single_rows(tmp_path, name, declared):
    session = original(fixed(tmp_path, FIXED[name]))
    policy = load_policy(write_bundle(tmp_path, "m.onnx", declared))
    assert policy.spec.findings["batched"]
    seen = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    expected = session.run(None, {"obs": seen})[0]
    np.testing.assert_allclose(act_in_lanes(policy, [seen[:3]])[0], expected[:3], atol=1e-6)


def test_its_state_is_each_rows_own(tmp_path):
    text = """(float[4, 3] obs, float[1, 4, 4] h_in)
        => (float[4, 4] actions, float[1, 4, 4] h_out) {
        x = Unsqueeze(obs, zero)  y, h_out = GRU <hidden_size = 4> (x, w, r, "", "", h_in)
        actions = Squeeze(h_out, zero) }"""
    session = original(
        path := write(tmp_path / "m.onnx", text, zero=[0], w=(1, 12, 3), r=(1, 12, 4))
    )
    steps, state = (
        np.random.default_rng(0).normal(size=(3, 4, 3)).astype("f4"),
        np.zeros((1, 4, 4), "f4"),
    )
    for seen, got in zip(steps, act_in_lanes(load_policy(path), steps), strict=True):
        expected, state = session.run(None, {"obs": seen, "h_in": state})
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_n_entries_are_one_row_if_they_interact_or_are_declared_so(tmp_path):
    path = fixed(tmp_path, "x = Softmax <axis = 0> (obs)  actions = MatMul(x, w)")
    assert_as_alone(path, {"obs": [5, 6]})
    with pytest.raises(PolicyError, match="export the policy at a batch of 1"):
        load_policy(write_bundle(tmp_path, "m.onnx", "inputs.obs.shape = [6]"))
    fixed(tmp_path, FIXED["plain"])
    assert_as_alone(write_bundle(tmp_path, "m.onnx", "inputs.obs.shape = [5, 6]"), {"obs": [5, 6]})


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("ReduceMax", "m = ReduceMax(obs)  x = Add(obs, m)  actions = ArgMax <axis = 1> (x)"),
        ("ReduceMax", "a = Abs(obs)  m = ReduceMax(a)  s = Max(m, high)  actions = Div(obs, s)"),
        ("ReduceMin", "a = Abs(obs)  m = ReduceMin(a)  s = Sign(m)  actions = Add(obs, s)"),
    ],
    ids=["behind an argmax", "only beside extremes", "only beside zeros"],
)
def test_the_proof_catches_a_wrong_rule(tmp_path, monkeypatch, op, body):
    def over_the_whole_batch(writer, node, x):
        return [batching.Operand(writer.again(node, [x.value])[0], writer.shape_of(node), None)]

    kind = "int64[1, 1]" if "ArgMax" in body else "float[1, 3]"
    text = f"(float[1, 3] obs) => ({kind} actions) {{ {body} }}"
    path = write(tmp_path / "m.onnx", text, high=np.float32(100))
    assert load_policy(path).spec.findings["batched"]
    monkeypatch.setitem(batching._RULES, ("", op), over_the_whole_batch)
    policy = assert_as_alone(path, {"obs": [3]}, batched=False)
    assert "differs from single runs" in policy.spec.findings["batching"]


def test_a_graph_that_has_its_batch_axis_gains_no_node(tmp_path):
    model = onnx.load(graphs.mlp(tmp_path / "m.onnx", last="Tanh"))

    def run(traced):
        names = [value.name for value in traced.graph.output]
        return dict(
            zip(
                names, plain_session(traced).run(names, {"obs": np.ones((1, 4), "f4")}), strict=True
            )
        )

    batched = vmap(model, {"obs": (4,)}, run)
    assert [node.op_type for node in batched.graph.node] == [
        node.op_type for node in model.graph.node
    ]


def test_what_nothing_reads_is_left_out(tmp_path):
    text = """(float[1, 1, 4] obs) => (float[1, 3] actions) {
        y, places = MaxPool <kernel_shape = [2]> (obs)  actions = Reshape(y, shape) }"""
    model = onnx.load(write(tmp_path / "m.onnx", text, shape=np.array([1, 3])))

    def run(traced):
        names, row = [value.name for value in traced.graph.output], np.ones((1, 1, 4), "f4")
        return dict(zip(names, plain_session(traced).run(names, {"obs": row}), strict=True))

    graph = vmap(model, {"obs": (1, 4)}, run).graph
    assert [(node.op_type, len(node.output)) for node in graph.node] == [("MaxPool", 1)]
    assert not graph.initializer


@pytest.mark.filterwarnings("error")
def test_a_half_precision_model_loads_without_a_warning(tmp_path):
    text = "(float16[1, 4096] obs) => (float16[1, 4096] actions) { actions = Tanh(obs) }"
    assert load_policy(write(tmp_path / "m.onnx", text)).spec.findings["batched"]


@pytest.mark.parametrize("opset", [17, 22, 23])
def test_samplers_are_seeded_at_any_opset_even_one_behind_another(tmp_path, opset):
    text = """(float[1, 3] obs) => (float[1, 3] actions) {
        a = RandomNormalLike(obs)  b = Add(obs, a)  c = RandomUniformLike(b)
        d = RandomNormal <shape = [1, 3]> ()  p = Sigmoid(d)  e = Bernoulli(p)
        actions = Sum(b, c, e) }"""
    policy = load_policy(write(tmp_path / "m.onnx", text, opset=opset))
    assert (policy.spec.findings["batched"], policy.spec.reproducible) == (True, True)
    first, again = (act_in_lanes(policy, [np.zeros((2, 3))], seeds=[1, 2])[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert (first[0] != first[1]).all()
