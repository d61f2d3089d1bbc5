"""A loaded model owes nothing to its files, and one that changes while it loads is refused."""

import gc
import shutil
import tempfile

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

from motorpool.adapters.bundle.folder import Bundle
from motorpool.core import PolicyError
from motorpool.engine import load_policy
from motorpool.engine.onnx import graph
from motorpool.engine.onnx.device_pass import DevicePass
from motorpool.engine.onnx.devices import CPU
from motorpool.engine.onnx.preparation import prepare
from motorpool.engine.onnx.session import Session
from motorpool.engine.text.checkpoint import Checkpoint

from ..support import checkpoints, graphs, kinds
from ..support.local import play
from ..support.released import write_bundle

TABLE = np.arange(40 * 64, dtype=np.float32).reshape(40, 64)


@pytest.fixture(params=["inline", "copied"])
def any_size(request, monkeypatch):
    if request.param == "copied":
        monkeypatch.setattr(graph, "MAX_INLINE_BYTES", 0)


def externalize(path, model=None):
    options = {"location": f"{path.name}.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model or onnx.load(path), path, save_as_external_data=True, **options)
    return path


def lookup(folder, table=TABLE):
    """ONNX Runtime reads a Gather's table in place, where it would repack a MatMul's."""
    text = (
        f"(int64[1] task) => (float[1, {table.shape[1]}] actions) {{ actions = Gather(t, task) }}"
    )
    return externalize(graphs.write(folder / "m.onnx", text, t=table))


def overwrite(folder):
    for file in folder.iterdir():
        file.write_bytes(bytes(file.stat().st_size))


def test_overwritten_emptied_or_deleted_weights_change_nothing(tmp_path, any_size):
    policy = load_policy(lookup(tmp_path))
    gc.collect()
    for change in (overwrite, lambda f: (f / "m.onnx.data").write_bytes(b""), shutil.rmtree):
        change(tmp_path)
        np.testing.assert_array_equal(play(policy, [np.int64(39)])[0], TABLE[39])


def test_large_weights_are_not_held_twice(tmp_path, any_size):
    load_policy(lookup(tmp_path / "small"))  # Whatever is imported for it.
    text = "(float[1, 4096] obs) => (float[1, 8192] actions) { actions = MatMul(obs, w) }"
    weights = np.ones((4096, 8192), np.float32)
    path = externalize(graphs.write(tmp_path / "m.onnx", text, w=weights))
    before = psutil.Process().memory_info().rss
    policy = load_policy(path)
    assert psutil.Process().memory_info().rss - before < 1.5 * weights.nbytes
    assert play(policy, [np.ones(4096)])[0][-1] == 4096


@pytest.mark.parametrize("location", ["m.onnx.data", "./m.onnx.data"])
def test_the_reference_of_the_proof_maps_no_file_either(tmp_path, any_size, location):
    model = onnx.load(path := lookup(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    saved, files = graph.Graph.read(path).as_saved()
    reference = Session(saved, CPU, weight_files=files)
    overwrite(tmp_path)
    got = reference.run({"task": np.array([7])}, ["actions"])
    np.testing.assert_array_equal(got["actions"], TABLE[7:8])


def test_weights_in_a_branch_or_a_constant_are_kept_too(tmp_path, any_size):
    text = """(int64[1] task) => (float[1, 64] actions) {
        t = Constant <value = float[1] {0}> ()  a = Gather(t, task)
        actions = If(yes) <then_branch = g1 () => (float[1, 64] x) { r = Gather(u, task)
            x = Add(a, r) }, else_branch = g2 () => (float[1, 64] y) { y = Neg(a) }> }"""
    model = onnx.load(path := graphs.write(tmp_path / "m.onnx", text, yes=np.array(True)))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(TABLE))
    model.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(TABLE, "u"))
    policy = load_policy(externalize(path, model))
    overwrite(tmp_path)
    np.testing.assert_array_equal(play(policy, [np.int64(3)])[0], 2 * TABLE[3])


def test_a_large_constant_is_read_wherever_it_is_kept(tmp_path, any_size):
    """To narrow a file that is fixed at a batch, and to see that it bounds its input."""
    text = """(float[3, 2048] obs) => (float[3, 2048] actions) {
        scaled = Mul(obs, scale)  actions = Tanh(scaled) }"""
    path = graphs.write(tmp_path / "m.onnx", text, first=TABLE, scale=np.full((3, 2048), 2, "f4"))
    (action,) = play(load_policy(externalize(path)), [np.r_[np.inf, np.ones(2047)]])
    np.testing.assert_allclose(action[:2], [1, np.tanh(2)], 1e-6)


def test_a_device_pass_is_loaded_again_without_the_files(tmp_path, any_size):
    read = graph.Graph.read(path := lookup(tmp_path))
    prepared, _ = prepare(read, Bundle.open(path).manifest, for_cpu=False)
    shutil.rmtree(tmp_path)
    again = DevicePass(read, prepared, CPU, frozenset())
    np.testing.assert_array_equal(
        again.run({"task": np.array([7])}, None, {})["actions"], TABLE[7:8]
    )


@pytest.mark.parametrize("kind", ["stored denoiser", "token actions"])
def test_other_kinds_of_policy_outlive_their_files(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(graph, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(graph, "SMALL_TENSOR", 8)
    folder = shutil.copytree(kinds.source(kind), tmp_path / "copy")
    (folder / "profile.json").unlink()
    for path in folder.glob("*.onnx"):
        externalize(path)
    policy, untouched = load_policy(folder), load_policy(kinds.source(kind))
    overwrite(folder)
    rows = kinds.observations(policy.spec, 1, np.random.default_rng(0))
    seen = [{key: values[0] for key, values in rows.items()}]
    np.testing.assert_array_equal(play(policy, seen, seed=0), play(untouched, seen, seed=0))


def test_safetensors_cut_short_while_they_are_read_raise_rather_than_kill(tmp_path):
    weights = Checkpoint.read(checkpoints.write(tmp_path)).weights
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(Exception, match="model.norm.weight"):  # noqa: RUF043
        weights["model.norm.weight"]


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("graph", "m.onnx"),
        ("graph", "m.onnx.data"),
        ("graph", "policy.toml"),
        ("stored denoiser", "encoder.onnx"),
        ("token actions", "model.safetensors"),
        ("language", "model.safetensors"),
        ("language", "tokenizer.json"),
    ],
)
def test_a_file_written_between_reading_and_hashing_is_refused(
    tmp_path, monkeypatch, kind, name, moment
):
    folder, hashed = tmp_path / "bundle", Bundle.profile
    if kind == "graph":
        write_bundle(folder, lookup(folder).name)
    else:
        shutil.copytree(kinds.source(kind), folder, ignore=shutil.ignore_patterns("profile.json"))

    def profile(*args, **options):
        early = hashed(*args, **options) if moment == "after" else None
        with (folder / name).open("ab") as file:
            file.write(b"\n")
        return early or hashed(*args, **options)

    monkeypatch.setattr(Bundle, "profile", profile)
    with pytest.raises(PolicyError, match=f"{name} changed while the policy was loading"):
        load_policy(folder)


def test_weights_outside_the_models_folder_are_refused(tmp_path, any_size):
    model = onnx.load(lookup(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.onnx.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(PolicyError, match="outside its own folder"):
        load_policy(tmp_path / "inner" / "m.onnx")


@pytest.mark.parametrize("size", [0, 100])
def test_weights_that_are_cut_short_are_refused(tmp_path, any_size, size):
    path = lookup(tmp_path)
    (tmp_path / "m.onnx.data").write_bytes(bytes(size))
    with pytest.raises(PolicyError, match=r"m\.onnx"):
        load_policy(path)


def test_with_nowhere_to_copy_large_weights_the_error_says_how_to_choose(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(PolicyError, match="TMPDIR"):
        load_policy(lookup(tmp_path))
