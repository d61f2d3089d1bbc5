"""What a trainer saves, if it isn't ONNX, is named for what it is, with what to do."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from motorpool.core import PolicyError
from motorpool.engine import load_policy

from ..support import graphs
from ..support.released import write_bundle


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "content")
    return file.getvalue()


def tarred(*names):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return file.getvalue()


def by_numpy(save):
    save(file := io.BytesIO(), np.ones(3))
    return file.getvalue()


FILES = {
    "a.zip": (
        zipped("data", "policy.pth", "_stable_baselines3_version"),
        "Baselines3.*onnx.export",
    ),
    "a.kinfer": (tarred("init_fn.onnx", "step_fn.onnx"), "kinfer.*tar -xf"),
    "script.pt": (zipped("m/data.pkl", "m/constants.pkl"), "TorchScript.*module:factory"),
    "state.pth.tar": (zipped("m/data.pkl", "m/data/0"), "PyTorch checkpoint.*Build the network"),
    "old.bin": (pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "PyTorch checkpoint"),
    "a.pt2": (zipped("m/archive_format", "m/data.pkl"), "torch.export"),
    "a.keras": (zipped("config.json", "model.weights.h5"), "Keras"),
    "a.h5": (b"\x89HDF\r\n\x1a\n", "HDF5.*tf2onnx"),
    "params": (pickle.dumps({"w": 1}), "pickle"),
    "a.cleanrl_model": (b"\x82\xa6params\x80", "Flax"),
    "a.safetensors": (safetensors.numpy.save({"w": np.ones(3)}), "no graph.*motorpool import"),
    "a.npz": (by_numpy(np.savez), "NumPy arrays"),
    "a.npy": (by_numpy(np.save), "NumPy array"),
    "a.tflite": (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    "a.ort": (b"\x14\0\0\0ORTM", "Name the .onnx file"),
    "a.nn": (b"\x10\0\0\0\0\0\0\0", "Unity"),
    "bundle.tar.gz": (tarred("b/policy.onnx", "b/policy.toml"), "of a bundle. Unpack"),
    "release.zip": (zipped("exported/policy.onnx"), "ONNX model in it. Unpack"),
    "other.zip": (zipped("notes.txt"), "an archive. Unpack"),
    "half.zip": (zipped("m/data.pkl")[:40], "cut short"),
    "a.onnx.gz": (gzip.compress(b"\x08\x08"), "compressed. Unpack"),
    "page.onnx": (b"\n\n<!DOCTYPE html>", "web page"),
    "pointer.pt": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "deploy.yaml": (b"step_dt: 0.02", "settings"),
    "mine.py": (b"def load(): ...", "module:factory"),
    "zeros.onnx": (bytes(2048), "no format known here"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_named_for_what_it_is_bare_or_in_a_bundle(tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    for source in (tmp_path / name, write_bundle(tmp_path, name)):
        with pytest.raises(PolicyError, match=f"{name} isn't an ONNX model: it is .*{message}"):
            load_policy(source)


def test_half_an_onnx_file_is_called_so(tmp_path):
    path = graphs.mlp(tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(PolicyError, match="cut short"):
        load_policy(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("_CHECKPOINT_METADATA", "Orbax"),
        ("rllib_checkpoint.json", "RLlib"),
        ("saved_model.pb", "SavedModel"),
        ("model.safetensors", "motorpool import"),
    ],
)
def test_a_checkpoints_folder_is_named_for_what_it_is(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(PolicyError, match=f"has no policy.toml: it is .*{message}"):
        load_policy(tmp_path)
