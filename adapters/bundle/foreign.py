"""Says what a file or folder is, and what to do with it, when it isn't a model that can be served.

It goes by first bytes and by the names in an archive. Nothing is unpacked or unpickled.
"""

import contextlib
import itertools
import re
from fnmatch import fnmatchcase
from pathlib import Path

_FACTORY = "name a function that loads it, as module:factory"
_TORCH = f"Export the policy with torch.onnx.export, or {_FACTORY}"
_WEIGHTS = f"Build the network with the code that trained it, then export it to ONNX or {_FACTORY}"
_TF = f"Convert it with tf2onnx, or {_FACTORY}"
_ORIGINAL = "Name the .onnx file that it was made from"
_UNITY = "Name the .onnx file that ML-Agents writes in its results folder"

_HOLDING = {
    "_stable_baselines3_version": (
        "a Stable-Baselines3 checkpoint. Load it with its algorithm's `load`, then export "
        f"`model.policy`, called with deterministic=True, by torch.onnx.export; or {_FACTORY}"
    ),
    "step_fn.onnx": (
        "a K-Scale kinfer archive. Unpack it with `tar -xf`, and name step_fn.onnx in a "
        "policy.toml that declares its carry as state. State starts at zero, so check that "
        "init_fn.onnx gives zeros"
    ),
    "policy.toml": "an archive of a bundle. Unpack it, and name the folder",
    "*.onnx": "an archive with an ONNX model in it. Unpack it, and name the .onnx file",
    "archive_format": f"a torch.export program. {_TORCH}",
    "serialized_exported_program.json": f"a torch.export program. {_TORCH}",
    "constants.pkl": f"a TorchScript module. {_TORCH}",
    "data.pkl": f"a PyTorch checkpoint. {_WEIGHTS}",
    "model.weights.h5": f"a Keras model. Export it to ONNX with `model.export`, or {_FACTORY}",
    "saved_model.pb": f"a TensorFlow SavedModel. {_TF}",
    "*.data-00000-of-*": f"a TensorFlow checkpoint. {_WEIGHTS}",
    "rllib_checkpoint.json": f"an RLlib checkpoint. Restore its module or policy. {_TORCH}",
    "_CHECKPOINT_METADATA": f"an Orbax checkpoint, as Brax and openpi save. {_WEIGHTS}",
    "_METADATA": f"an Orbax checkpoint, as Brax and openpi save. {_WEIGHTS}",
    "model*.safetensors": (
        "a Hugging Face or LeRobot checkpoint. `motorpool import` makes a bundle of its folder"
    ),
}
"""What an archive or a folder is, by the first of these names that it holds."""

_BEGINNING = {
    rb"\Z": "empty. Save or download it again",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Download the raw file that the page shows",
    rb".{4}\x00{4}\{": (
        "safetensors, which are weights with no graph. For a LeRobot or language model, run "
        f"`motorpool import` on its folder. For any other: {_WEIGHTS}"
    ),
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": f"a PyTorch checkpoint. {_WEIGHTS}",
    rb"\x80[\x02-\x05]": f"a Python pickle, as Brax, RLlib and joblib save. {_WEIGHTS}",
    rb"\x89HDF": f"an HDF5 file, as Keras saves. {_TF}",
    rb"\x93NUMPY": f"a NumPy array. {_WEIGHTS}",
    rb".{4}TFL3": f"a TensorFlow Lite model. {_TF}",
    rb".{4}ORTM": f"in ONNX Runtime's own format. {_ORIGINAL}",
    rb".{4}ET\d\d": f"an ExecuTorch program. Go back to the PyTorch module. {_TORCH}",
    rb"GGUF": "a GGUF model. Run `motorpool import` on the checkpoint that it was made from",
    rb"[fp]trt": f"a TensorRT engine. {_ORIGINAL}",
    rb"[\x81-\x8f][\xa1-\xbf]": f"MessagePack, as Flax and CleanRL save weights. {_WEIGHTS}",
    rb"PK\x03\x04": "a zip archive that is cut short or damaged. Save or download it again",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": (
        "compressed. Unpack it, and name the model in it"
    ),
}

_ENDING = {
    (".py",): "Python source. Name the function in it that loads the policy, as module:factory",
    (".pt", ".pth", ".ckpt", ".jit"): f"named as a PyTorch checkpoint. {_TORCH}",
    (".pb",): f"a TensorFlow graph. {_TF}",
    (".index", ".meta", ".data-00000-of-00001"): f"part of a TensorFlow checkpoint. {_WEIGHTS}",
    (".nn", ".sentis"): f"a model for Unity's own runtime. {_UNITY}",
    (".engine", ".plan", ".trt", ".rknn", ".mnn", ".mlmodel"): f"for another runtime. {_ORIGINAL}",
    (".data", ".onnx_data"): "a model's external weights. Name the .onnx file beside it",
    (".json", ".yaml", ".yml"): "a file of settings. Name the model, or a folder with policy.toml",
}

_MAX_NAMES = 4096


def explain_file(path: Path) -> str | None:
    """The words after "it is", for a file that didn't parse as ONNX. None if it is unknown."""
    if (names := _archived(path)) is not None:
        if names and all(name.endswith(".npy") for name in names):
            return f"an archive of NumPy arrays. {_WEIGHTS}"
        return _by_names(names) or "an archive. Unpack it, and name the model in it"
    with path.open("rb") as file:
        head = file.read(64)
    found = [text for start, text in _BEGINNING.items() if re.match(start, head, re.DOTALL)]
    found += [text for suffixes, text in _ENDING.items() if path.suffix.lower() in suffixes]
    if head.startswith(b"\x08"):  # An ONNX file begins with the tag of its IR version.
        found.append("cut short or damaged. Export or download it again")
    return found[0] if found else None


def explain_folder(path: Path) -> str | None:
    """As `explain_file`, for a folder with neither policy.toml nor an ONNX file."""
    return _by_names([entry.name for entry in itertools.islice(path.glob("*"), _MAX_NAMES)])


def _by_names(names: list[str]) -> str | None:
    leaves = [name.rpartition("/")[2] for name in names]
    held = (text for name, text in _HOLDING.items() if any(fnmatchcase(n, name) for n in leaves))
    return next(held, None)


def _archived(path: Path) -> list[str] | None:
    """The names in a zip or tar archive. None for any other file, or a damaged one."""
    import tarfile  # Only a load that has failed needs these.
    import zipfile

    # Each format and each compression has errors of its own.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as zipped:
        return zipped.namelist()
    with contextlib.suppress(Exception), tarfile.open(path) as tarred:
        # A file of zeros reads as a tar archive with nothing in it.
        return [member.name for member in itertools.islice(tarred, _MAX_NAMES)] or None
    return None
