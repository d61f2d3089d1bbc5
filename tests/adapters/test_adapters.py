"""What policy.toml declares is what the model gets, and what the robot gets."""

import json

import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from scipy import stats
from scipy.spatial.transform import Rotation

from motorpool.adapters.rotations import converter
from motorpool.core import BrokenReplyError, InvalidInputError, PolicyError, UnsupportedError
from motorpool.engine import load_policy

from ..support import graphs
from ..support.local import connection, echoing, play
from ..support.released import write_bundle

PART = '[[inputs.obs.parts]]\nfrom = "x"\n'
STATISTICS = {
    "observation.state": {"mean": [1, 2], "std": [2, 4], "min": [0, 0], "max": [2, 8]},
    "norm_stats": {"state": {"q01": [0, 0], "q99": [4, 4], "mask": [True, False]}},
    "mean": [1, 1],
    "var": [4, 16],
}


@pytest.fixture
def bundle(tmp_path):
    (tmp_path / "stats.json").write_text(json.dumps(STATISTICS))
    return lambda text, *shape: echoing(tmp_path, f'statistics = "stats.json"\n{text}', *shape)


@pytest.mark.parametrize(
    ("declared", "seen", "expected"),
    [
        ("size = 4\nslice = [1, 3]", [1, 2, 3, 4], [2, 3]),
        ("size = 3\nreorder = [2, 0]", [1, 2, 3], [3, 1]),
        ("size = 2\npad_to = 3\noffset = 1", [1, 2], [2, 3, 1]),
        ("subtract = [1, 2]\nscale = 10\noffset = [0.5, 0]", [2, 4], [10.5, 20]),
        ("clip = [-1, [1, 5]]", [3, 3], [1, 3]),
        ("subtract = 1e9", [1e9 + 0.25], [0.25]),
        ('normalize = {method = "mean_std", key = "observation.state"}', [3, 0], [1, -0.5]),
        ('normalize = {method = "mean_std"}', [3, 3], [1, 0.5]),
        ('normalize = {method = "min_max", key = "observation.state"}', [2, 2], [1, -0.5]),
        ('normalize = {method = "quantile", key = "norm_stats/state"}', [1, 3], [-0.5, 3]),
        ("shape = [2, 2]\nslice = [1, 4]", [[1, 2], [3, 4]], [2, 3, 4]),
        (
            'size = 6\nrotation = {from = "quat_wxyz", to = "gravity", at = 1}',
            [7, 0, 1, 0, 0, 8],
            [7, 0, 0, 1, 8],
        ),
    ],
)
def test_a_part_is_transformed_as_declared(bundle, declared, seen, expected):
    (action,) = play(bundle(PART + declared, len(expected)), [{"x": seen}])
    np.testing.assert_allclose(action, expected, atol=1e-6)


def test_parts_are_concatenated_from_nested_keys_constants_and_the_step(bundle):
    parts = [
        'from = "arm/q"\nsize = 2',
        "constant = [7, 8]",
        "step = true\nscale = 0.5",
        'from = "goal"\nsize = 1\ndefault = 9',
    ]
    policy = bundle("".join(f"[[inputs.obs.parts]]\n{part}\n" for part in parts), 6)
    seen = [{"arm": {"q": (1, 2), "unread": object()}}, {"arm/q": [3, 4], "goal": 0.0}]
    assert np.array(play(policy, seen)).tolist() == [[1, 2, 7, 8, 0, 9], [3, 4, 7, 8, 0.5, 0]]


def test_history_is_term_by_term_on_parts_and_step_by_step_on_the_input(bundle):
    parts = PART + "size = 1\n{0}" + PART + "size = 1\nscale = 10\n{0}"
    seen = [{"x": [1.0]}, {"x": [2.0]}]
    by_term = play(bundle(parts.format("history = 2\n"), 4), seen)
    by_step = play(
        bundle('[inputs.obs]\nhistory = 2\nstart = "zeros"\n' + parts.format(""), 2, 2), seen
    )
    assert np.array(by_term).tolist() == [[1, 1, 10, 10], [1, 2, 10, 20]]
    assert np.array(by_step).tolist() == [[[0, 0], [1, 10]], [[1, 10], [2, 20]]]


def test_the_previous_action_is_the_models_own_output(tmp_path):
    text = "(float[1, 2] obs) => (float[1, 1] actions) { actions = MatMul(obs, w) }"
    graphs.write(tmp_path / "m.onnx", text, w=np.ones((2, 1), np.float32))
    declared = PART + "size = 1\n[[inputs.obs.parts]]\nprevious_action = true\n[action]\nscale = 10"
    policy = load_policy(write_bundle(tmp_path, "m.onnx", declared))
    assert np.ravel(
        play(policy, [[1.0], [2.0], [3.0]], action_space=Box(0, 35, (1,)))
    ).tolist() == [10, 30, 35]


@pytest.mark.parametrize(
    ("declared", "output", "expected"),
    [
        ("scale = [2, 3]\noffset = 1", [1, 1], [3, 4]),
        ('unnormalize = {method = "mean_std", key = "observation.state"}', [1, -0.5], [3, 0]),
        (
            'slice = [0, 2]\nunnormalize = {method = "min_max", key = "observation.state"}',
            [1, -0.5, 9],
            [2, 2],
        ),
        ("reorder = [1, 2, 0]", [1, 2, 3], [2, 3, 1]),
        ("place = [1, 2, 0]", [1, 2, 3], [3, 1, 2]),
        ("gripper = {index = -1, threshold = 0.5, below = 1, above = -1}", [0.7, 0.7], [0.7, -1]),
        ("clip = [-1, 1]", [-3, 0.5], [-1, 0.5]),
        (
            'rotation = {from = "6d_rows", to = "axis_angle"}',
            [0, -2, 0, 1, 5, 0, 9],
            [0, 0, np.pi / 2, 9],
        ),
        (
            'relative_to = {from = "obs", size = 3, slice = [0, 2], pad_to = 3}',
            [1, 2, 3],
            [2, 4, 3],
        ),
    ],
)
def test_an_action_is_transformed_as_declared(bundle, declared, output, expected):
    (action,) = play(bundle(f"[action]\n{declared}", len(output)), [np.array(output, float)])
    np.testing.assert_allclose(action, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
async def test_a_choice_is_drawn_as_the_outputs_meaning_says(bundle, kind):
    chances = np.array([0.2, 0.0001, 0.7999])
    seen = np.tile(np.log(chances) if kind == "logits" else chances, (4000, 1))
    for choose in ("argmax", "sample"):
        policy = bundle(f'profile.output.kind = "{kind}"\naction.choose = "{choose}"', 3)
        lanes = connection(policy, action_space=Discrete(3)).lanes(4000, seeds=range(4000))
        firsts = int((await lanes.act(seen) == 0).sum())
        assert (
            firsts == 0 if choose == "argmax" else stats.binomtest(firsts, 4000, 0.2).pvalue > 0.001
        )


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (
            PART + "histroy = 2",
            r"unknown key 'histroy' in inputs.obs.parts\[0\]: did you mean 'history'",
        ),
        ("[acton]\nscale = 1", "unknown key 'acton' at the top: did you mean 'action'"),
        (PART + 'start = "zero"\nhistory = 2', "can't be 'zero': did you mean 'zeros'"),
        ('[[inputs.observations.parts]]\nfrom = "x"', "the model has no 'observations'.*'obs'"),
        (PART + "size = 3", r"the parts make 3 values, but the model takes \[4\]"),
        (PART + "scale = [1, 2]", r"parts\[0\].scale: expected one number or 4, got 2"),
        (PART + 'scale = "2"', "Expected `float | array`, got `str`"),
        (PART + "scale = nan", "finite"),
        (PART + "slice = [0, 4]", "`size` is missing"),
        (PART + "previous_action = true", "this has 'from', 'previous_action'"),
        (PART + "stride = 2", "stride does nothing without history"),
        (PART + 'normalize = {method = "mean_std"}', "statistics are for 2 values, not 4"),
        (
            PART + 'normalize = {method = "quantile", key = "observation.stat"}',
            "did you mean 'observation.state'",
        ),
        (PART + 'size = 4\nrotation = {from = "quat", to = "gravity"}', "unknown format 'quat'"),
        (
            '[[inputs.observation.state.parts]]\nfrom = "x"',
            "inputs.observation.state.*needs quotes",
        ),
        ('[inputs.obs.parts]\nfrom = "x"', r"start each part with \[\[inputs.obs.parts"),
        (PART + 'normalize = "mean_std"', "normalize must be a table, with the keys 'method'"),
        (PART + "image = {range = [0, 1]}", "image needs 'model_layout'"),
        ("horizon = 2", "more than the model's chunk of 1"),
        ("[action]\nplace = [0, 1, 1, 2]", "each of 0 to 3 once"),
        ('profile.output.kind = "logits"', "choose"),
        ('profile = {output.kind = "delta", action.kind = "absolute"}', "relative_to"),
        ('profile = {output.kind = "absolute", action.kind = "delta"}', "makes absolute ones"),
        ('profile = {output.units = "deg", action.units = "rad"}', "no scale"),
        ("scale = = 1", "line 3"),
    ],
)
def test_a_wrong_declaration_is_refused_by_name(bundle, declared, message):
    with pytest.raises(PolicyError, match=message):
        bundle(declared, 4)


def test_history_that_would_be_scrambled_is_refused(bundle):
    with pytest.raises(PolicyError, match="history belongs on the input"):
        bundle((PART + "size = 1\nhistory = 3\n") * 2, 3, 2)
    with pytest.raises(PolicyError, match="first axis isn't 3 steps"):
        bundle(PART + "size = 2\nhistory = 3", 2, 3)


def test_files_that_a_windows_editor_saved_are_the_same_bundle(bundle, tmp_path):
    clean = bundle("# größe\n" + PART + 'normalize = {method = "mean_std"}\n', 2)
    for path in (tmp_path / "policy.toml", tmp_path / "stats.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    saved = load_policy(tmp_path)
    assert saved.spec.version == clean.spec.version
    np.testing.assert_array_equal(play(saved, [[3, 3]]), play(clean, [[3, 3]]))

    (tmp_path / "policy.toml").write_text('model = "policy.onnx"', encoding="utf-16")
    with pytest.raises(PolicyError, match="save it as UTF-8"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        (
            {"observation_space": Box(0, 1, (5,))},
            r"must be float32\[4\], but the env's is float32\[5\]",
        ),
        ({"observation_space": Dict(state=Box(0, 1, (4,)))}, "no observation 'obs'"),
        (
            {"action_space": Box(-1, 1, (3,))},
            r"takes float32\[3\], but the policy gives float32\[2\]",
        ),
        ({"action_space": Discrete(2)}, r"set \[action\] choose"),
        ({"action_space": Box(0, 4, (2,))}, "ends in tanh.*scale = 2 and offset = 2"),
    ],
)
def test_spaces_that_dont_fit_are_refused_with_both_sides_shown(models, spaces, message):
    with pytest.raises(InvalidInputError, match=message) as caught:
        connection(load_policy(models / "tanh.onnx"), **spaces)
    assert "The env emits" in str(caught.value)
    assert "The policy reads 'obs' float32[4] and gives float32[2]" in str(caught.value)


@pytest.mark.parametrize(
    ("declared", "space"),
    [
        ("action.scale = 1", Box(-3, 3, (2,))),
        ("", Box(-1, 1, (2,))),
        ("", Box(-np.inf, np.inf, (2,))),
    ],
)
def test_tanh_is_served_where_its_scaling_is_settled(models, tmp_path, declared, space):
    policy = load_policy(write_bundle(tmp_path, models / "tanh.onnx", declared))
    assert space.contains(play(policy, [np.ones(4)], action_space=space)[0])


def test_clipping_never_rounds_past_a_bound(bundle):
    (action,) = play(bundle("", 2), [[5, -5]], action_space=Box(-0.1, 0.1, (2,), np.float64))
    assert 0.0999999 < float(action[0]) <= 0.1
    assert float(action[1]) >= -0.1


def test_a_discrete_action_out_of_range_never_reaches_the_robot(tmp_path):
    policy = echoing(tmp_path, "", dtype="int64")
    assert play(policy, [2], action_space=Discrete(3)) == [2]
    with pytest.raises(BrokenReplyError, match="out of its range"):
        play(policy, [3], action_space=Discrete(3))
    with pytest.raises(UnsupportedError, match="can't be averaged"):
        connection(policy, ensemble=0.01)


ROTATIONS = Rotation.random(200, random_state=0)
MATRICES = ROTATIONS.as_matrix()
WRITTEN = {
    "quat_xyzw": ROTATIONS.as_quat(canonical=True),
    "quat_wxyz": np.roll(ROTATIONS.as_quat(canonical=True), 1, axis=1),
    "axis_angle": ROTATIONS.as_rotvec(),
    "matrix": MATRICES.reshape(-1, 9),
    "6d_rows": np.hstack([MATRICES[:, 0], MATRICES[:, 1]]),
    "6d_columns": np.hstack([MATRICES[:, :, 0], MATRICES[:, :, 1]]),
    "euler_xyz": ROTATIONS.as_euler("xyz"),
    "euler_ZYZ": ROTATIONS.as_euler("ZYZ"),
    "gravity": ROTATIONS.inv().apply([0, 0, -1]),
}


@pytest.mark.parametrize("source", [name for name in WRITTEN if name != "gravity"])
def test_rotations_match_scipy(source):
    for target, expected in WRITTEN.items():
        np.testing.assert_allclose(
            converter(source, target)[2](WRITTEN[source]), expected, atol=1e-9
        )


def test_rotations_match_mujoco():
    matrices = converter("quat_wxyz", "matrix")[2](WRITTEN["quat_wxyz"])
    for quaternion, matrix in zip(WRITTEN["quat_wxyz"], matrices, strict=True):
        mujoco.mju_quat2Mat(expected := np.empty(9), quaternion)
        np.testing.assert_allclose(matrix, expected, atol=1e-9)


def test_a_quaternions_sign_survives_reordering_and_unwrapped_angles():
    past_half_turn = np.array([[np.sin(1.6), 0, 0, np.cos(1.6)]])
    assert converter("quat_xyzw", "quat_wxyz")[2](past_half_turn)[0, 0] < 0
    np.testing.assert_allclose(
        converter("quat_xyzw", "axis_angle_unwrapped")[2](past_half_turn), [[3.2, 0, 0]]
    )


def test_a_zero_quaternion_is_the_rows_own_error(bundle):
    policy = bundle(PART + 'size = 4\nrotation = {from = "quat_xyzw", to = "gravity"}', 3)
    with pytest.raises(InvalidInputError, match="quaternion"):
        play(policy, [np.zeros(4)])


def test_a_key_that_was_meant_for_an_optional_one_is_refused(bundle):
    policy = bundle(
        PART + 'size = 1\n[[inputs.obs.parts]]\nfrom = "command"\nsize = 1\ndefault = 0', 2
    )
    with pytest.raises(InvalidInputError, match="'commands' isn't read"):
        play(policy, [{"x": [1], "commands": [1]}])
    with pytest.raises(InvalidInputError, match="'commands' isn't read"):
        connection(policy, observation_space=Dict(x=Box(0, 1, (1,)), commands=Box(0, 1, (1,))))


def test_rotations_arent_ensembled_and_a_flag_is_no_decay(bundle):
    policy = bundle('action.rotation = {from = "axis_angle", to = "quat_wxyz"}', 3)
    with pytest.raises(UnsupportedError, match="can't be averaged"):
        connection(policy, ensemble=0.0)
    with pytest.raises(InvalidInputError, match="ensemble must be a decay"):
        connection(policy, ensemble=False)


def test_a_model_named_past_its_bundle_says_so(bundle, tmp_path):
    bundle("action.scale = 2", 1)
    assert "not applied" in load_policy(tmp_path / "policy.onnx").spec.findings["notes"][0]
