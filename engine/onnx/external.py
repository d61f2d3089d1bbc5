"""Private copies of a graph's external weights, so that overwriting their files is safe.

ONNX Runtime would map those files. A new checkpoint saved over one would then change a running
model, and the moment at which the file is empty would kill the process with SIGBUS.
"""

import mmap
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import onnx
from onnx import external_data_helper as helper

from ...core.errors import PolicyError

_COPY_BYTES = 2**20


def weight_files(tensors: Iterable[onnx.TensorProto], model: Path) -> list[str]:
    """The files that hold these tensors, relative to the model's folder. Raises PolicyError."""
    names = [*dict.fromkeys(helper.ExternalDataInfo(tensor).location for tensor in tensors)]
    for name in names:
        if not (file := model.parent / name).is_file():
            raise PolicyError(f"{model} keeps its weights in {name!r}, which isn't beside it")
        if file.is_symlink() or file.stat().st_nlink > 1:
            raise PolicyError(f"{file} is a link, which ONNX reads no weights through. Copy it")
        if not file.resolve().is_relative_to(model.parent.resolve()):
            raise PolicyError(
                f"{model} keeps its weights in {name!r}, outside its own folder, where ONNX reads "
                "none. Save it again with the weights beside it"
            )
    return names


def inline(tensor: onnx.TensorProto, model: Path) -> None:
    """Reads the tensor's values into the tensor itself."""
    try:
        helper.load_external_data_for_tensor(tensor, str(model.parent))
    except Exception as error:
        raise PolicyError(f"{model}: its external weights can't be read: {error}") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def copy_privately(
    tensors: Iterable[onnx.TensorProto], model: Path
) -> dict[str, Future[mmap.mmap]]:
    """Points the tensors at copies of their files, and returns each copy by its new location.

    The copies are made on a thread, while the caller hashes the same files.
    """
    copies: dict[str, Future[mmap.mmap]] = {}
    thread = ThreadPoolExecutor(1, thread_name_prefix="weights")
    for tensor in tensors:
        entry = next(entry for entry in tensor.external_data if entry.key == "location")
        file = model.parent / entry.value
        # Graphs that are joined may each have a model.onnx.data, in folders of their own.
        entry.value = quote(str(file), safe="")
        if entry.value not in copies:
            copies[entry.value] = thread.submit(_private_copy, file)
    thread.shutdown(wait=False)
    return copies


def _private_copy(file: Path) -> mmap.mmap:
    """A temporary file rather than memory: ONNX Runtime repacks most weights for its kernels, and
    the system can then drop these pages. It has no name, so even a killed process leaves nothing.
    """
    try:
        with file.open("rb") as source, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    except ValueError:
        raise PolicyError(f"{file} should hold weights, but is empty") from None
    except OSError as error:
        raise PolicyError(
            f"{file} can't be copied to a temporary file, as large weights are before they are "
            f"served: {error.strerror}. TMPDIR chooses the folder, which needs room for them"
        ) from None
