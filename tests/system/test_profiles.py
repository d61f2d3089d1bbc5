"""A recorded bundle proves itself at each load."""

import hashlib
import json

import numpy as np
import pytest

from motorpool.core import PolicyError
from motorpool.engine import load_policy

from ..support import graphs
from ..support.graphs import write
from ..support.infinity import taken
from ..support.joined import ENCODER, load, write_pair
from ..support.local import python_bundle
from ..support.processes import motorpool
from ..support.released import write_bundle

DECLARED = """
[profile]
source = "run 12"
output = {kind = "delta", units = "rad"}
[[inputs.obs.parts]]
from = "state"
size = 4
history = 2
[[inputs.obs.parts]]
noise = "normal"
size = 1
"""


@pytest.fixture
def bundle(tmp_path):
    graphs.lstm(tmp_path / "m.onnx", inputs=9)
    return write_bundle(tmp_path, "m.onnx", DECLARED)


def test_recording_in_an_env_seals_the_bundle(bundle):
    version = load_policy(bundle).spec.version
    motorpool("record", bundle, "--env", "tests.support.toys:Walk", "--steps", 4)
    profile = json.loads((bundle / "profile.json").read_text())
    assert (profile["source"], profile["output"]) == ("run 12", {"kind": "delta", "units": "rad"})
    names = ("policy.toml", "m.onnx", "pairs.npz")
    assert profile["files"] == {
        n: hashlib.sha256((bundle / n).read_bytes()).hexdigest() for n in names
    }
    spec = load_policy(bundle).spec
    assert (spec.version, spec.findings["pairs"]) == (version, {"count": 8, "difference": 0})
    assert "--replace" in motorpool("record", bundle, code=1)

    graphs.lstm(bundle / "m.onnx", inputs=9, seed=1)
    with pytest.raises(PolicyError, match=r"m\.onnx changed after the profile"):
        load_policy(bundle)
    assert "doesn't reproduce recorded pair 0" in motorpool("record", bundle, "--replace", code=1)
    (bundle / "profile.json").unlink()
    with pytest.raises(PolicyError, match="doesn't reproduce recorded pair 0"):
        load_policy(bundle)


def test_pairs_from_the_training_code_catch_a_wrong_declaration(tmp_path):
    session = graphs.original(graphs.mlp(tmp_path / "m.onnx", inputs=4))
    states = np.random.default_rng(0).normal(size=(5, 2))
    windows = np.hstack([np.vstack([np.zeros(2), states[:-1]]), states])
    np.savez(
        tmp_path / "mine.npz",
        observation=states,
        action=[graphs.Alone(session).act(w) for w in windows],
    )

    part = '[[inputs.obs.parts]]\nfrom = "state"\nhistory = 2\n'
    command = ("record", tmp_path, "--pairs", tmp_path / "mine.npz")
    write_bundle(tmp_path, "m.onnx", part)
    assert "doesn't reproduce recorded pair 0 (step 0)" in motorpool(*command, code=1)
    assert not (tmp_path / "profile.json").exists()
    write_bundle(tmp_path, "m.onnx", part + 'start = "zeros"')
    assert "with 5 pairs" in motorpool(*command)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": np.zeros((2, 4)), "action": np.zeros((2, 2))}, "expected equally long arrays"),
        (
            {"observation": np.zeros((2, 4)), "action": np.zeros((2, 2)), "step": [1, 2]},
            "count up from 0",
        ),
        ({"observation": np.zeros((2, 5)), "action": np.zeros((2, 2))}, "can't be replayed"),
        ({"observation": np.array([{}]), "action": np.zeros((1, 2))}, "can't be read"),
    ],
)
def test_malformed_pairs_are_refused(bundle, arrays, message):
    np.savez(bundle / "pairs.npz", **arrays)
    with pytest.raises(PolicyError, match=message):
        load_policy(bundle)


def test_inspect_prints_the_pipeline(bundle):
    shown = motorpool("inspect", bundle)
    for line in (
        "8: observation 'state', history 2 (stride 1, start repeat)",
        "1: normal noise",
        "h_in from h_out",
        "delta in rad",
        "bit for bit",
    ):
        assert line in shown


def test_half_precision_lowers_what_overflows(tmp_path):
    graphs.mlp(tmp_path / "policy.onnx", 3, 1)
    write_bundle(tmp_path, "policy.onnx", "profile.atol = 0.05")
    motorpool("record", tmp_path, "--env", "Pendulum-v1")
    assert taken(load_policy(tmp_path, device="cpu"), 3, huge=1e5) == "bbb"
    assert taken(load_policy(tmp_path, device="cpu+fp16"), 3, huge=1e5) == "..."


def test_fp16_is_served_only_within_the_profiles_tolerance(tmp_path):
    model, device = graphs.mlp(tmp_path / "policy.onnx", 3, 1), "cpu+fp16"
    with pytest.raises(PolicyError, match="needs a bundle with recorded pairs"):
        load_policy(model, device=device)
    motorpool("record", write_bundle(tmp_path, model.name), "--env", "Pendulum-v1")
    with pytest.raises(PolicyError, match="doesn't reproduce recorded pair"):
        load_policy(tmp_path, device=device)
    motorpool("record", write_bundle(tmp_path, model.name, "profile.atol = 0.02"), "--replace")
    assert 0 < load_policy(tmp_path, device=device).spec.findings["pairs"]["difference"] < 0.02


def test_both_files_are_sealed(tmp_path):
    pair = write_pair(tmp_path)
    version = load(pair).spec.version
    motorpool("record", pair)
    files = json.loads((pair / "profile.json").read_text())["files"]
    assert files.keys() == {"policy.toml", "encoder.onnx", "policy.onnx"}
    write(pair / "encoder.onnx", ENCODER, w=(8, 3), seed=2)
    with pytest.raises(PolicyError, match=r"encoder\.onnx changed"):
        load_policy(pair)
    (pair / "profile.json").unlink()
    assert load_policy(pair).spec.version != version


def test_a_profile_covers_the_bundles_code(tmp_path):
    motorpool("record", python_bundle(tmp_path, "sealed", "x['obs']"))
    with pytest.raises(PolicyError, match=r"sealed\.py changed"):
        load_policy(python_bundle(tmp_path, "sealed", "-x['obs']"))
