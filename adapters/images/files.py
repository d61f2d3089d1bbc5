"""Image files and 8-bit pixels. Pillow decides which files are valid, and what their pixels are."""

import contextlib
import io
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import PIL.Image
import simplejpeg

from ...core.errors import InvalidInputError, TooLargeError
from ...core.specs import Array

MAX_PIXELS = 4096 * 4096
_MODES = {1: "L", 2: "LA", 4: "RGBA"}


class PixelTable(NamedTuple):
    """A lookup table from a camera's 8-bit pixels to the model's values."""

    levels: Array
    """float32[channels, 256]: each channel's value for each level."""
    planar: bool


@contextlib.contextmanager
def open_image(data: bytes, name: str) -> Generator[PIL.Image.Image]:
    """A JPEG or PNG file within the limits. Pillow decodes it when its pixels are first used."""
    try:
        with PIL.Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as file:
            check_num_pixels(file.height * file.width, name)
            if file.mode not in ("RGB", "RGBA", "L", "LA", "P"):
                raise InvalidInputError(f"{name}: expected 8 bits a channel, got mode {file.mode}")
            yield file
    except PIL.Image.DecompressionBombError:
        raise _too_large(name) from None
    except (OSError, SyntaxError, ValueError):
        raise InvalidInputError(f"{name}: the bytes aren't a whole JPEG or PNG file") from None


def rgb_pixels(file: PIL.Image.Image, data: bytes) -> Array:
    """uint8[height, width, 3] of a file that `open_image` has open for this data."""
    # simplejpeg is libjpeg-turbo, as Pillow's decoder is, but writes straight to an array. The two
    # may have different versions of it, which differ in how they fill in a progressive file's
    # missing scans. So those go to Pillow, as does any file that draws so much as a warning.
    if file.format == "JPEG" and "progressive" not in file.info:
        # Limits the decoder to the checked size.
        buffer = np.empty((file.height, file.width, 3), np.uint8)
        with contextlib.suppress(ValueError):
            pixels = simplejpeg.decode_jpeg(
                data, "RGB", fastdct=False, fastupsample=False, buffer=buffer, strict=True
            )
            if pixels.shape == buffer.shape:
                return buffer
    return np.asarray(file if file.mode == "RGB" else file.convert("RGB"))


def stored_pixels(file: PIL.Image.Image, count: int, name: str) -> Array:
    """uint8[height, width, count] of a file with just that many channels.

    They needn't be colors, so none is made up from the others, or left out.
    """
    if count not in _MODES:
        raise InvalidInputError(f"{name}: no file holds {count} channels. Send a uint8 array")
    if file.mode != _MODES[count]:
        hint = '. To convert colors, declare model_channels = "gray"' * (count == 1)
        raise InvalidInputError(
            f"{name}: expected a file of mode {_MODES[count]}, got mode {file.mode}{hint}"
        )
    return np.atleast_3d(np.asarray(file))


def check_num_pixels(num_pixels: int, name: str) -> None:
    if num_pixels > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> TooLargeError:
    return TooLargeError(f"{name} has over {MAX_PIXELS:,} pixels")
