"""Sends camera images as JPEG or PNG files, for a network slower than encoding them."""

import functools
import io
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import IO

import numpy as np

from ...core.errors import UnsupportedError
from ...core.host.parallel import run_all
from ...core.host.waiting import Waiter
from ...core.rows import PredictRequest
from ...core.specs import BYTES, Array, ModelSpec, Tensors, TensorSpec

_OPTIONS = {"jpeg": {"quality": 95, "subsampling": 0}, "png": {"compress_level": 1}}
_SMALL_BYTES = {"jpeg": 2**16, "png": 2**13}
"""So many bytes of pixels are encoded in about the time that it takes to hand them to a thread."""
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""Pillow's name for each number of channels that a file can hold."""


async def compressed(
    request: PredictRequest, spec: ModelSpec, file_format: str, waiter: Waiter
) -> PredictRequest:
    """The same, with files for the raw images. Those of all rows and cameras share all cores."""
    encodings: list[Callable[[], None]] = []
    sizes: list[int] = []

    def encode(files: Array, row: int, image: Array, order: str) -> None:
        files[row] = _encode(image, order, file_format)

    def with_files(observations: Tensors) -> Tensors:
        """Its arrays of files are filled in once the encodings have run."""
        converted = dict(observations)
        for key, tensor in (spec.observations or {}).items():
            if tensor.image and key in observations and _fits_a_file(observations[key], tensor):
                files = converted[key] = np.empty(len(observations[key]), BYTES)
                for row, image in enumerate(observations[key]):
                    encodings.append(functools.partial(encode, files, row, image, tensor.image))
                    sizes.append(image.nbytes)
        return converted

    history = request.history
    history = history and replace(history, observations=with_files(history.observations))
    request = replace(request, observations=with_files(request.observations), history=history)
    small = _SMALL_BYTES[file_format]
    work = functools.partial(run_all, encodings, spread=max(sizes, default=0) > small)
    if sum(sizes) > small:
        await waiter.compute(work)
    else:
        work()
    return request


def _fits_a_file(images: Array, tensor: TensorSpec) -> bool:
    """Rows of the wrong type or shape go as they are, for the server to say what is wrong."""
    shape = images.shape[1:]
    return (
        images.dtype == np.uint8
        and tensor.fits(shape)
        and _num_channels(shape, str(tensor.image)) in _MODES
    )


def _num_channels(shape: tuple[int, ...], order: str) -> int:
    return 1 if order == "hw" else shape[order.index("c")]


def _encode(image: Array, order: str, file_format: str) -> bytes:
    try:
        import PIL.Image
    except ImportError:
        raise UnsupportedError("compressing images needs Pillow: pip install pillow") from None

    mode = _MODES[_num_channels(image.shape, order)]
    if mode.endswith("A"):  # JPEG has no alpha channel.
        file_format = "png"
    # Pillow reorders the channels many times faster than NumPy does.
    if order.startswith("chw"):
        planes = image[::-1] if order.endswith("bgr") else image
        picture = PIL.Image.merge(mode, [*map(PIL.Image.fromarray, planes)])
    else:
        size, pixels = image.shape[1::-1], np.ascontiguousarray(image).data
        stored = "BGR" if order.endswith("bgr") else mode
        picture = PIL.Image.frombytes(mode, size, pixels, "raw", stored)
    # Pillow holds the GIL while it writes a JPEG, unless the file has a descriptor.
    plain = file_format == "png" or image.nbytes <= _SMALL_BYTES[file_format]
    with io.BytesIO() if plain else _scratch_file() as file:
        picture.save(file, file_format, **_OPTIONS[file_format])
        file.seek(0)
        return file.read()


def _scratch_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("jpeg"), "r+")
    return tempfile.TemporaryFile(buffering=0)
