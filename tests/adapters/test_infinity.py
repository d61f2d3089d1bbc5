"""A row with infinity is refused, unless the bundle or the graph bounds that very value."""

import asyncio

import numpy as np
import pytest

from motorpool.core import InvalidInputError
from motorpool.engine import load_policy

from ..support import graphs, kinds
from ..support.infinity import INF, refused, taken
from ..support.local import connection, echoing, play
from ..support.released import write_bundle

REFUSAL = "infinity, or overflows"
CONSTANTS = {
    "low": np.float32(-5),
    "high": np.float32(5),
    "zero": np.float32(0),
    "most": np.finfo(np.float32).max,
    "gains": np.array([2, -2, 0, 2], np.float32),
    "limits": np.array([5, 5, INF, INF], np.float32),
    "order": np.array([3, 0]),
    "square": np.array([-1, 2, 2]),
    **{f"i{n}": np.array([n]) for n in range(5)},
}


def layered(folder, body, size=4, dtype="float"):
    """`body` makes x from obs. Then a layer and an argmax hide whatever is wrong with it."""
    text = f"""({dtype}[1, 4] obs) => (int64[1] actions) {{
        {body}  y = MatMul(x, w)  actions = ArgMax <axis = 1, keepdims = 0> (y) }}"""
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return graphs.write(folder / "policy.onnx", text, w=(size, 3), **used)


@pytest.mark.parametrize(
    ("body", "size", "expected"),
    [
        ("x = Identity(obs)", 4, "...."),
        ("x = Clip(obs, low, high)", 4, "bbbb"),
        ('x = Clip(obs, "", high)', 4, "++++"),
        ("x = Clip(obs, low, most)", 4, "----"),
        ("x = Min(obs, limits)", 4, "++.."),
        ("x = Relu(obs)", 4, "----"),
        ("x = Tanh(obs)", 4, "bbbb"),
        ("a = Sub(obs, high)  b = Div(a, high)  c = Max(b, low)  x = Min(c, high)", 4, "bbbb"),
        ("a = Mul(obs, gains)  x = Min(a, high)", 4, "+-.+"),
        ("a = Mul(obs, gains)  x = Clip(a, low, high)", 4, "bb.b"),
        ("a = Clip(obs, low, high)  x = Add(a, obs)", 4, "...."),
        ("a = Softmax(obs)  x = Clip(a, low, high)", 4, "...."),
        ("a = Gather <axis = 1> (obs, order)  x = Min(a, high)", 2, "+bb+"),
        ("a = IsInf(obs)  x = Where(a, zero, obs)", 4, "bbbb"),
        ("a = Greater(obs, high)  x = Where(a, high, obs)", 4, "++++"),
        (
            "a = Slice(obs, i0, i1, i1)  b = Slice(obs, i1, i4, i1)  c = Min(b, high)"
            "  x = Concat <axis = 1> (c, a)",
            4,
            ".+++",
        ),
        (
            "a = Reshape(obs, square)  b = Transpose <perm = [0, 2, 1]> (a)  c = Flatten(b)"
            "  d, e = Split <axis = 1> (c)  f = Tanh(d)  x = Concat <axis = 1> (f, e)",
            4,
            "b.b.",
        ),
        ("a, b = Split <axis = 1> (obs)  c = Sub(a, b)  x = Clip(c, low, high)", 2, "...."),
        ("a = Cast <to = 7> (obs)  b = Cast <to = 1> (a)  x = Clip(b, low, high)", 4, "...."),
    ],
)
def test_a_graph_takes_infinity_where_it_bounds_it(tmp_path, body, size, expected):
    policy = load_policy(layered(tmp_path, body, size))
    assert taken(policy) == expected
    with np.errstate(over="ignore"):
        assert taken(policy, huge=1e300) == expected


def test_whatever_a_random_graph_takes_gets_the_action_of_a_large_number(tmp_path):
    steps = [
        *(f"{op}(X)" for op in ("Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Atan", "Softsign")),
        *("Clip(X, low, high)", "Clip(X, low)", "Min(X, limits)", "Max(X, low)", "Mul(X, gains)"),
        *("Sub(high, X)", "Add(X, obs)", "Sub(X, obs)"),
    ]
    rng, num_taken = np.random.default_rng(0), 0
    for _ in range(40):
        chosen = zip("abx", ("obs", "a", "b"), rng.choice(steps, 3), strict=True)
        body = "  ".join(f"{name} = {step.replace('X', x)}" for name, x, step in chosen)
        text = f"(float[1, 4] obs) => (float[1, 3] actions) {{ {body}  actions = MatMul(x, w) }}"
        path = graphs.write(tmp_path / "m.onnx", text, w=(4, 3), **CONSTANTS)
        policy, alone = load_policy(path), graphs.Alone(graphs.original(path))
        for index, sides in enumerate(taken(policy)):
            for sign in {"b": (1, -1), "+": (1,), "-": (-1,), ".": ()}[sides]:
                infinite, large = (np.where(np.arange(4) == index, sign * v, 1) for v in (INF, 1e9))
                got = play(policy, [infinite])[0]
                np.testing.assert_allclose(got, alone.act(large), atol=1e-5, err_msg=body)
                num_taken += 1
    assert num_taken > 100


def test_a_value_that_also_goes_into_the_state_isnt_bounded(tmp_path):
    text = """(float[1, 4] obs, float[1, 4] h_in) => (float[1, 4] actions, float[1, 4] h_out) {
        a = Tanh(obs)  actions = Add(a, h_in)  h_out = Identity(obs) }"""
    assert taken(load_policy(graphs.write(tmp_path / "m.onnx", text))) == "...."


def test_a_float64_that_the_graph_casts_must_fit(tmp_path):
    body = "a = Cast <to = 1> (obs)  x = Min(a, limits)"
    policy = load_policy(layered(tmp_path, body, dtype="double"))
    assert (taken(policy, huge=1e300), taken(policy, huge=1e30)) == ("++..", "bbbb")


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    "declarations",
    [
        "",
        "inputs.obs.scale = 2",
        'inputs.obs.parts = [{from = "x", size = 2, history = 2, scale = 2}]',
        'inputs.obs.parts = [{from = "x", size = 2, scale = 2}, {constant = [0, 0]}]',
    ],
)
def test_a_float16_input_overflows_early(tmp_path, declarations):
    policy = echoing(tmp_path, declarations, 4, dtype="float16")
    size = 2 if "parts" in declarations else 4
    assert taken(policy, size, huge=1e5) == "." * size
    assert taken(policy, size, huge=3e4) == "b" * size


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("part", "whole", "huge", "expected"),
    [
        ("clip = [-1, 1]", "", INF, "bbbb"),
        ("clip = [[0, -inf, 0, -inf], [9, 9, inf, inf]]", "", INF, "b+-."),
        ("scale = [1, -1, 0, 1]", "clip = [-inf, 9]", INF, "+-.+"),
        ("slice = [0, 2], pad_to = 4", "", INF, "..bb"),
        ("scale = [1, 1e30, -1e30, 1]", "", 1e20, "b..b"),
        ("scale = 1e300", "clip = [-1, 1]", 1e20, "bbbb"),
        ('rotation = {from = "quat_xyzw", to = "quat_wxyz"}', "", INF, "...."),
        ('rotation = {from = "euler_xyz", to = "axis_angle"}', "clip = [-1, 1]", INF, "...b"),
        ('rotation = {from = "axis_angle", to = "euler_xyz"}', "clip = [-1, 1]", INF, "...b"),
    ],
)
def test_a_bundle_takes_what_it_bounds(tmp_path, part, whole, huge, expected):
    declarations = f'[inputs.obs]\nparts = [{{from = "x", size = 4, {part}}}]\n{whole}'
    assert taken(echoing(tmp_path, declarations, 4), huge=huge) == expected


def test_the_graphs_bounds_are_found_through_the_adapters(tmp_path):
    layered(tmp_path, "x = Min(obs, limits)")
    part = '{from = "x", size = 4, reorder = [3, 2, 1, 0], scale = [1, -1, 1, 1]}'
    policy = load_policy(write_bundle(tmp_path, "policy.onnx", f"inputs.obs.parts = [{part}]"))
    assert taken(policy) == "..-+"


def test_a_value_must_be_bounded_at_every_place_of_its_history(tmp_path):
    text = "(float[1, 4] obs) => (float[1, 4] actions) { actions = Min(obs, limits) }"
    graphs.write(tmp_path / "policy.onnx", text, limits=np.array([5, INF, 5, 5], np.float32))
    policy = load_policy(write_bundle(tmp_path, "policy.onnx", "inputs.obs.history = 2"))
    assert taken(policy, 2) == "+."
    assert play(policy, [[INF, 1], [2, 3]])[1].tolist() == [5, 1, 2, 3]


@pytest.mark.parametrize("value", [INF, 1e38])
@pytest.mark.parametrize("clip", [False, True])
def test_a_history_row_is_checked_even_where_a_stride_skips_it(tmp_path, value, clip):
    part = '{from = "x", size = 1, history = 2, stride = 2, scale = 10'
    part += ", clip = [0, 99]}" if clip else "}"
    policy = echoing(tmp_path, f"action.chunk = true\ninputs.obs.parts = [{part}]", 2, 1)
    if clip:
        assert play(policy, [[1], [value], [2], [3]], horizon=2)[3].tolist() == [20]
    else:
        with pytest.raises(InvalidInputError, match=f"'x'.*{REFUSAL} float32 at step 1"):
            play(policy, [[1], [value], [2]], horizon=2)


async def test_a_refused_row_stays_where_it_was(tmp_path):
    async with connection(echoing(tmp_path, "inputs.obs.history = 2", 2)).episode() as episode:
        await episode.act([1.0])
        with pytest.raises(InvalidInputError, match=REFUSAL):
            await episode.act([INF])
        assert (await episode.act([2.0])).tolist() == [1, 2]


def test_the_actions_clip_doesnt_hide_an_infinite_base(tmp_path):
    declarations = '[action]\nrelative_to = {from = "pose", size = 1}\nclip = [-1, 1]'
    with pytest.raises(InvalidInputError, match=f"'pose'.*{REFUSAL}"):
        play(echoing(tmp_path, declarations, 1), [{"obs": [0.0], "pose": [INF]}])


def test_a_key_that_is_also_a_base_still_overflows_its_input(tmp_path):
    text = "(float[1, 1] obs) => (float[1, 1] actions) { actions = Softsign(obs) }"
    graphs.write(tmp_path / "policy.onnx", text)
    declarations = 'action.relative_to = {from = "obs", size = 1}'
    policy = load_policy(write_bundle(tmp_path, "policy.onnx", declarations))
    assert taken(policy, 1, huge=1e300) == "."


@pytest.mark.parametrize("name", ["token actions", "stored denoiser"])
def test_other_kinds_of_policy_refuse_it_too(name):
    policy = load_policy(kinds.source(name))
    request = kinds.first_step(policy, 2)
    floats = next(values for values in request.observations.values() if values.dtype.kind == "f")
    floats[1].flat[0] = INF
    (fault,) = asyncio.run(policy.predict(request)).faults
    assert fault.row == 1
    assert REFUSAL in str(fault.error)


def test_a_python_policy_takes_only_what_its_bundle_bounds(tmp_path):
    bare = load_policy("tests.support.toys:doubler")
    assert [taken(bare, huge=huge) for huge in (INF, 1e300, 1e30)] == ["....", "....", "bbbb"]
    assert refused(bare, np.array([[INF, 1], [1, 1]], np.float16)).tolist() == [True, False]
    declarations = "inputs.obs = {shape = [2], clip = [-inf, [9, inf]]}\n"
    declarations += 'inputs.total = {shape = [2], state = "sum"}'
    bundle = write_bundle(tmp_path, "tests.support.toys:accumulator", declarations)
    assert taken(load_policy(bundle), 2) == "+."
