"""Resizes a uint8 plane, RGB or RGBA, with Pillow's exact result or without antialiasing.

Each method has a plain implementation, which defines the result, and a quick one. The quick ones
rely on undocumented details of their libraries, so for each size they must first match the plain
one on a test image.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import cv2
import numpy as np
import PIL.Image

from ...core.specs import Array

Size: TypeAlias = tuple[int, int]
"""Height and width."""
Shape: TypeAlias = tuple[int, ...]
Resize: TypeAlias = Callable[[Array], Array]

FILTERS = {
    "bilinear": PIL.Image.Resampling.BILINEAR,
    "bicubic": PIL.Image.Resampling.BICUBIC,
    "lanczos": PIL.Image.Resampling.LANCZOS,
    "nearest": PIL.Image.Resampling.NEAREST,
}
_WEIGHT_BITS = 22
"""Pillow's weights for 8-bit images are integers, with this many bits after the point."""
_WIDEST_SUPPORT = 3
"""Lanczos reads this many pixels to each side, times the scale when shrinking."""
_STRIP_PIXELS = 2**16
"""So many pixels stay in a core's own cache as int32."""
_MIN_WEIGHTED_PIXELS = 2**12
"""Below this, Pillow is faster than SciPy. It also keeps the test image large enough not to match
by chance, for the shapes where Pillow takes its two passes in the other order.
"""
_MAX_QUICK_EDGE, _MAX_QUICK_SCALE = 4096, 32
"""Limits on the cost of building weights, since a client may send ever new sizes."""
_MAX_OPENCV_SHRINK = 25
"""Past this ratio the plain way wins: it converts only the sampled pixels to float."""
_MAX_OPENCV_ERROR = 2e-4
"""In levels, along each axis."""

# Images are spread over the cores already. OpenCV's own threads would spin against ours.
cv2.setNumThreads(0)


def resize(pixels: Array, size: Size, interpolation: str) -> Array:
    """From 0 to 255: uint8 for one of Pillow's filters, and else float32."""
    return chosen_way(pixels.shape[:2], size, interpolation, pixels.shape[2:])(pixels)


@functools.lru_cache(64)
def chosen_way(source: Size, size: Size, interpolation: str, pixel: Shape = (3,)) -> Resize:
    """The quickest function that is right for these sizes. `pixel` is (), (3,) or (4,)."""
    if interpolation in FILTERS:
        return _like_pillow(source, size, pixel, FILTERS[interpolation])
    return _without_antialiasing(source, size, pixel)


def _like_pillow(source: Size, size: Size, pixel: Shape, kind: PIL.Image.Resampling) -> Resize:
    def plain(pixels: Array) -> Array:
        return np.asarray(PIL.Image.fromarray(pixels).resize((size[1], size[0]), kind))

    if (
        kind == PIL.Image.Resampling.NEAREST
        or pixel == (4,)  # Pillow weights colors by their alpha.
        or source[1] == size[1]  # Pillow then skips its slower pass.
        or min(math.prod(source), math.prod(size)) < _MIN_WEIGHTED_PIXELS
        or max(source) > _MAX_QUICK_EDGE
        or max(source[0] / size[0], source[1] / size[1]) > _MAX_QUICK_SCALE
    ):
        return plain
    quick, noise = WeightedSums(source, size, kind), _noise((*source, *pixel))
    return quick if np.array_equal(quick(noise), plain(noise)) else plain


class WeightedSums:
    """Pillow's two passes, across and then down, as products with sparse matrices of its weights.

    The integers are the same, but SciPy sums whole rows at a time, which the CPU vectorises.
    """

    def __init__(self, source: Size, size: Size, kind: PIL.Image.Resampling) -> None:
        self._down, self._across = (
            _weights(*edge, kind) for edge in zip(source, size, strict=True)
        )
        self._overshoots = kind != PIL.Image.Resampling.BILINEAR
        self._width = size[1]
        self._strip_rows = max(32, _STRIP_PIXELS // max(source[1], size[1]))

    def __call__(self, pixels: Array) -> Array:
        narrow = np.empty((len(pixels), self._width, *pixels.shape[2:]), np.uint8)
        for top in range(0, len(pixels), self._strip_rows):
            strip = slice(top, top + self._strip_rows)
            cv2.transpose(self._mix(self._across, cv2.transpose(pixels[strip])), narrow[strip])
        return self._mix(self._down, narrow)

    def _mix(self, weights: Any, rows: Array) -> Array:
        sums = weights @ rows.reshape(len(rows), -1).astype(np.int32)
        sums += 1 << (_WEIGHT_BITS - 1)
        sums >>= _WEIGHT_BITS
        if self._overshoots:
            sums.clip(0, 255, out=sums)
        return sums.astype(np.uint8).reshape(len(sums), -1, *rows.shape[2:])


def _weights(before: int, after: int, kind: PIL.Image.Resampling) -> Any:
    """Pillow's filter weights as sparse int32[after, before], measured by resizing impulses.

    Impulses that are further apart than the filter's support share a column of the test image.
    """
    import scipy.sparse  # Slow to import, and many cameras never need it.

    reach = math.ceil(_WIDEST_SUPPORT * max(before / after, 1)) + 1
    period, places = 2 * reach + 1, np.arange(before)
    probe = np.zeros((before, period), np.int32)
    probe[places, places % period] = 1 << _WEIGHT_BITS
    response = np.asarray(PIL.Image.fromarray(probe).resize((period, after), kind))
    rows, phases = np.nonzero(response)
    first = ((rows + 0.5) * before / after).astype(np.int64) - reach
    columns = first + (phases - first) % period
    return scipy.sparse.csr_array((response[rows, phases], (rows, columns)), (after, before))


def _without_antialiasing(source: Size, size: Size, pixel: Shape) -> Resize:
    def plain(pixels: Array) -> Array:
        return _sampled(pixels, size)

    def quick(pixels: Array) -> Array:
        return cv2.resize(pixels.astype(np.float32), size[::-1], interpolation=cv2.INTER_LINEAR)

    if math.prod(source) > _MAX_OPENCV_SHRINK * math.prod(size):
        return plain
    # Some builds of OpenCV round each sample's place to float32, which at 640 pixels is an error
    # of 0.006 levels. Stripes show the worst that a misplaced sample can do, along each axis.
    probe = _noise((*source, *(pixel or (3,))))
    probe[..., 0] = np.arange(source[0])[:, None] % 2 * 255
    probe[..., 1] = np.arange(source[1]) % 2 * 255
    probes = [probe] if pixel else cv2.split(probe)
    error = max(np.abs(quick(probe) - plain(probe)).max() for probe in probes)
    return quick if error <= _MAX_OPENCV_ERROR else plain


def _sampled(pixels: Array, size: Size) -> Array:
    """Bilinear samples at pixel centres, as torch takes them. Pillow always antialiases."""
    for axis, length in enumerate(size):
        last = pixels.shape[axis] - 1
        places = ((np.arange(length) + 0.5) * (last + 1) / length - 0.5).clip(0, last)
        below = places.astype(np.int64)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - 1 - axis))
        above = np.minimum(below + 1, last)
        pixels = pixels.take(below, axis) * (1 - share) + pixels.take(above, axis) * share
    return pixels


def _noise(shape: Shape) -> Array:
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
