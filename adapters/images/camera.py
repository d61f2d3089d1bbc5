"""From a camera's image, raw or as a file, to the pixels that a model was trained on."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import PIL.Image

from ...core.errors import InvalidInputError, PolicyError
from ...core.specs import Array, ImageOrder, TensorSpec
from ..bundle.manifest import Image
from ..chain import Chain
from . import channels
from .files import PixelTable, check_num_pixels, open_image, rgb_pixels, stored_pixels
from .resizing import FILTERS, resize

_FLIPS = {"vertical": 0, "horizontal": 1}
_TURNS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}
_ORDERS: dict[tuple[str, str | None], ImageOrder] = {
    ("hwc", "rgb"): "hwc_rgb",
    ("hwc", "bgr"): "hwc_bgr",
    ("chw", "rgb"): "chw_rgb",
    ("chw", "bgr"): "chw_bgr",
    ("hwc", None): "hwc",
    ("chw", None): "chw",
    ("hw", None): "hw",
}


class Camera:
    """Decodes, flips, rotates, crops and resizes, in that order; then converts the values.

    Many threads may use it at once. It moves pixels with OpenCV, since NumPy is many times slower
    where the last axis is as short as three channels. Channels that aren't colors, such as stacked
    images, go through it one plane at a time.
    """

    def __init__(
        self,
        key: str,
        image: Image,
        *,
        shape: list[int] | None,
        model_shape: tuple[int, ...],
        per_channel: Chain,
        floats: bool,
        where: str,
    ) -> None:
        """`shape` is the raw image's, if declared. `per_channel` is applied after scaling to
        `image.range`. `floats` is whether the model's input is a float type.
        """
        _check(image, where)
        channels.check(image, where)
        self.key, self._image, self._per_channel = key, image, per_channel
        self._name = f"image {key!r}"
        self._colors = None if isinstance(image.channels, int) else image.channels or "rgb"
        self._raw_count, count = channels.raw_count(image), channels.model_count(image)
        self._model_colors = image.model_channels or ("rgb" if count == 3 else self._colors)
        planar = self._planar = image.model_layout != "hwc"
        wanted = model_shape[-2:] if planar else model_shape[-3:-1]
        made = image.resize or (tuple(image.crop[-2:]) if image.crop else wanted)
        if len(model_shape) < len(image.model_layout) or made != wanted:
            raise PolicyError(
                f"{where}: this makes {image.model_layout} images of {list(made)}, "
                f"but the model's input is {list(model_shape)}"
            )
        self.shape = (count, *wanted) if planar else (*wanted, count)
        self.size = math.prod(self.shape)

        self._raw_size: tuple[int | None, ...] = (None, None)
        if shape is not None:
            sizes = dict(zip(image.layout, shape, strict=False))
            if len(shape) != len(image.layout) or sizes.get("c", 1) != self._raw_count:
                raise PolicyError(
                    f"{where}.shape: expected {image.layout} with {self._raw_count} channels"
                )
            self._raw_size = sizes["h"], sizes["w"]
        elif image.resize is None and image.crop is None:
            self._raw_size = wanted[::-1] if image.rotate % 180 else wanted
        raw = dict(zip("hwc", (*self._raw_size, self._raw_count), strict=True))
        self.spec = TensorSpec(
            tuple(raw[axis] for axis in image.layout),
            np.dtype(np.uint8),
            image=_ORDERS[image.layout, self._colors if self._raw_count == 3 else None],
        )
        # The arithmetic is done once for each of the 256 levels, and pixels then look it up.
        levels = self._convert(np.arange(256.0)[:, None].repeat(count, axis=1))
        self._levels = np.ascontiguousarray(levels.T, np.float32)
        self._interleaved_levels = levels.astype(np.float32)[None]
        self._line = _as_line(levels) if self._colors else None
        self.table = PixelTable(self._levels, planar) if image.interpolation in FILTERS else None
        """None if resizing leaves values between the levels."""
        self.dtype = np.dtype(np.float32 if floats or self.table is None else np.uint8)

    def leave_as_pixels(self) -> None:
        """Makes `write` give uint8 pixels, channels last. The caller then applies `table`."""
        if self._planar:
            self.shape = (*self.shape[1:], self.shape[0])
        self.dtype, self._planar = np.dtype(np.uint8), False

    def write(self, image: bytes | Array, out: Array) -> None:
        """Fills a contiguous array of its `shape` and `dtype`, from a raw image or a file."""
        if self._colors is None:
            self._write_planes(
                [self._resize(self._orient_and_crop(p)) for p in self._planes(image)], out
            )
            return
        is_file = isinstance(image, bytes)
        pixels = self._orient_and_crop(self._decode(image) if is_file else self._raw(image))
        is_bgr = self._colors == "bgr" and not is_file
        if self._model_colors == "gray":
            self._write_planes([self._resize(_gray(pixels, is_bgr=is_bgr))], out)
            return
        if self._colors == "rgba" != self._model_colors:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
        pixels = self._resize(pixels)
        # Red and blue are swapped only now, after resizing, when there are usually fewer pixels.
        if (self._model_colors == "bgr") != is_bgr:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
        if not self._planar:
            out[...] = self._values(pixels)
        elif self.table is None or self.dtype == np.uint8:
            cv2.split(self._values(pixels), tuple(out))
        else:  # A plane is looked up twice as fast as three channels together.
            for channel, plane in enumerate(cv2.split(pixels)):
                cv2.LUT(plane, self._levels[channel], out[channel])

    def describe(self) -> list[str]:
        image = self._image
        made = "_".join(filter(None, (image.model_layout, self._model_colors)))
        optional = {
            f"flip {image.flip}": image.flip,
            f"rotate {image.rotate}": image.rotate,
            f"crop {image.crop}": image.crop,
            f"{image.fit} to {list(image.resize or ())} ({image.interpolation})": image.resize,
        }
        return [
            f"{self.spec.image} image" + f" {self.spec}" * (self._raw_count != 3),
            *(text for text, declared in optional.items() if declared),
            f"{made} in {list(image.range)}",
            *self._per_channel.described,
        ]

    def _write_planes(self, planes: Sequence[Array], out: Array) -> None:
        outs = out if self._planar else out.transpose(2, 0, 1)
        if self.table is None:
            outs[...] = self._convert(np.stack(planes, -1, dtype=np.float32)).transpose(2, 0, 1)
            return
        for plane, levels, target in zip(planes, self._levels, outs, strict=True):
            target[...] = plane if self.dtype == np.uint8 else cv2.LUT(plane, levels)

    def _values(self, pixels: Array) -> Array:
        if self.dtype == np.uint8:
            return pixels
        if self.table is not None:
            return cv2.LUT(pixels, self._interleaved_levels)
        if self._line is not None:
            return cv2.transform(pixels.astype(np.float32, copy=False), self._line)
        return self._convert(pixels.astype(np.float32, copy=False)).astype(np.float32)

    def _convert(self, pixels: Array) -> Array:
        low, high = self._image.range
        return self._per_channel(pixels * (high - low) / 255 + low)

    def _raw(self, image: Array) -> Array:
        if self._image.layout == "hwc":
            self._check_size(*image.shape[:2])
            return image
        self._check_size(*image.shape[1:])
        return cv2.merge(tuple(image))

    def _planes(self, image: bytes | Array) -> Array:
        """uint8[channels, height, width]"""
        if isinstance(image, bytes):
            return self._decode(image).transpose(2, 0, 1)
        planes = image if self._image.layout == "chw" else np.atleast_3d(image).transpose(2, 0, 1)
        self._check_size(*planes.shape[1:])
        return planes

    def _decode(self, data: bytes) -> Array:
        with open_image(data, self._name) as file:
            self._check_size(file.height, file.width)
            if self._colors is None:
                return stored_pixels(file, self._raw_count, self._name)
            if self._colors == "rgba":
                return np.asarray(file.convert("RGBA"))
            return rgb_pixels(file, data)

    def _check_size(self, height: int, width: int) -> None:
        check_num_pixels(height * width, self._name)
        if not height * width or self._raw_size not in ((None, None), (height, width)):
            raise self._invalid(f"expected {self.spec}, got a height of {height}, width {width}")

    def _orient_and_crop(self, pixels: Array) -> Array:
        image = self._image
        if image.flip is not None:
            pixels = cv2.flip(pixels, _FLIPS[image.flip])
        if image.rotate:
            pixels = cv2.rotate(pixels, _TURNS[image.rotate])
        if image.crop is None:
            return pixels
        *corner, height, width = image.crop
        spare = (pixels.shape[0] - height, pixels.shape[1] - width)
        top, left = corner or (round(room / 2) for room in spare)
        if not (0 <= top <= spare[0] and 0 <= left <= spare[1]):
            raise self._invalid(f"{list(pixels.shape[:2])} is too small to crop to {image.crop}")
        return pixels[top : top + height, left : left + width]

    def _resize(self, pixels: Array) -> Array:
        image = self._image
        if image.resize is None or image.resize == pixels.shape[:2]:
            return pixels
        if image.fit == "stretch":
            return resize(pixels, image.resize, image.interpolation)
        ratio = max(pixels.shape[0] / image.resize[0], pixels.shape[1] / image.resize[1])
        height, width = (max(1, int(size / ratio)) for size in pixels.shape[:2])
        resized = resize(pixels, (height, width), image.interpolation)
        share = {"top_left": 0.0, "center": 0.5, "bottom_right": 1.0}[image.anchor]
        top, left = int((image.resize[0] - height) * share), int((image.resize[1] - width) * share)
        padded = np.zeros((*image.resize, *resized.shape[2:]), resized.dtype)
        padded[top : top + height, left : left + width] = resized
        return padded

    def _invalid(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"{self._name}: {problem}")


def _gray(pixels: Array, *, is_bgr: bool) -> Array:
    """Converts with Pillow, since OpenCV rounds some colors to another level."""
    colors = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if is_bgr else pixels
    return np.asarray(PIL.Image.fromarray(colors).convert("L"))


def _as_line(levels: Array) -> Array | None:
    """The affine matrix, [n, n + 1], that gives these [256, n] values. None if clipping has made
    them nonlinear.
    """
    gains, offsets = (levels[-1] - levels[0]) / 255, levels[0]
    straight = np.arange(256)[:, None] * gains + offsets
    if not (np.abs(straight - levels) <= 1e-12 * np.abs(levels).max(axis=0)).all():
        return None
    return np.column_stack([np.diag(gains), offsets])


def _check(image: Image, where: str) -> None:
    if image.resize is not None and image.fit is None:
        raise PolicyError(
            f'{where}.image: resize needs fit = "stretch" or "pad", whichever training used. '
            "The wrong one ruins a policy silently, so it is never guessed"
        )
    if image.resize is None and (unused := image.given("fit", "interpolation")):
        raise PolicyError(f"{where}.image: {unused[0]} does nothing without resize")
    if image.fit != "pad" and image.given("anchor"):
        raise PolicyError(f'{where}.image: anchor does nothing without fit = "pad"')
    if image.crop is not None and (len(image.crop) not in (2, 4) or 0 in image.crop[-2:]):
        raise PolicyError(f"{where}.image.crop: expected [height, width] or [top, left, h, w]")
    if not -np.inf < image.range[0] < image.range[1] < np.inf:
        raise PolicyError(f"{where}.image.range: expected [low, high], such as [0, 1]")
