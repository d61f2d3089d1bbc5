"""From a camera's image, raw or as a file, to the pixels that a model was trained on."""

import contextlib
import io
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import PIL.Image

from ..core.errors import InvalidInputError, PolicyError, TooLargeError
from ..core.specs import Array, ImageOrder, TensorSpec
from .chain import Chain
from .manifest import Image

MAX_PIXELS = 4096 * 4096
_FILTERS = {
    "bilinear": PIL.Image.Resampling.BILINEAR,
    "bicubic": PIL.Image.Resampling.BICUBIC,
    "lanczos": PIL.Image.Resampling.LANCZOS,
    "nearest": PIL.Image.Resampling.NEAREST,
}
_ORDERS: dict[tuple[str, str], ImageOrder] = {
    ("hwc", "rgb"): "hwc_rgb",
    ("hwc", "bgr"): "hwc_bgr",
    ("chw", "rgb"): "chw_rgb",
    ("chw", "bgr"): "chw_bgr",
}


class PixelTable(NamedTuple):
    """All that is left to do to a camera's 8-bit pixels."""

    levels: Array
    """float32[3, 256]: each channel's value for each level."""
    planar: bool


class Camera:
    """Decodes, flips, rotates, crops and resizes, in that order; then converts the values."""

    def __init__(
        self,
        key: str,
        image: Image,
        *,
        shape: list[int] | None,
        model_shape: tuple[int, ...],
        per_channel: Chain,
        where: str,
    ) -> None:
        """`shape` is the raw image's, if declared. `per_channel` follows the value range."""
        _check(image, where)
        self._key, self._image, self._per_channel = key, image, per_channel
        planar = image.model_layout == "chw"
        wanted = model_shape[-2:] if planar else model_shape[-3:-1]
        made = image.resize or (tuple(image.crop[-2:]) if image.crop else wanted)
        if len(model_shape) < 3 or made != wanted or not (planar or model_shape[-1] == 3):
            raise PolicyError(
                f"{where}: this makes {image.model_layout} images of {list(made)}, "
                f"but the model's input is {list(model_shape)}"
            )
        self.shape = (3, *wanted) if planar else (*wanted, 3)

        self._raw_size: tuple[int | None, ...] = (None, None)
        if shape is not None:
            if len(shape) != 3 or shape[image.layout.index("c")] != 3:
                raise PolicyError(f"{where}.shape: expected {image.layout} with 3 channels")
            self._raw_size = tuple(shape[:2] if image.layout == "hwc" else shape[1:])
        elif image.resize is None and image.crop is None:
            self._raw_size = wanted[::-1] if image.rotate % 180 else wanted
        self.spec = TensorSpec(
            (*self._raw_size, 3) if image.layout == "hwc" else (3, *self._raw_size),
            np.dtype(np.uint8),
            image=_ORDERS[image.layout, image.channels],
        )
        # Whatever is done to values is done once to each of the 256 levels, and then looked up.
        self._levels = self._convert(np.arange(256.0)[:, None].repeat(3, axis=1)).T.astype("f4")
        self.table = PixelTable(self._levels, planar) if image.interpolation in _FILTERS else None
        """None if resizing leaves values between the levels."""

    def __call__(self, images: Array) -> Array:
        """float32[n, *shape] from n raw images or files."""
        out = np.empty((len(images), *self.shape), np.float32)
        planes = out if self._image.model_layout == "chw" else out.transpose(0, 3, 1, 2)
        for row, image in enumerate(images):
            if (pixels := self.pixels(image)).dtype == np.uint8:
                for channel, levels in enumerate(self._levels):
                    planes[row, channel] = levels.take(pixels[..., channel])
            else:
                planes[row] = self._convert(pixels).transpose(2, 0, 1)
        return out

    def pixels(self, image: bytes | Array) -> Array:
        """[height, width, 3] from 0 to 255, in the model's size and order of channels."""
        pixels = self._resize(self._frame(self._rgb(image)))
        return pixels[..., ::-1] if self._image.model_channels == "bgr" else pixels

    def describe(self) -> list[str]:
        image = self._image
        optional = {
            f"flip {image.flip}": image.flip,
            f"rotate {image.rotate}": image.rotate,
            f"crop {image.crop}": image.crop,
            f"{image.fit} to {list(image.resize or ())} ({image.interpolation})": image.resize,
        }
        return [
            f"{self.spec.image} image",
            *(text for text, declared in optional.items() if declared),
            f"{image.model_layout}_{image.model_channels} in {list(image.range)}",
            *self._per_channel.described,
        ]

    def _convert(self, pixels: Array) -> Array:
        low, high = self._image.range
        return self._per_channel(pixels * (high - low) / 255 + low)

    def _rgb(self, image: bytes | Array) -> Array:
        if isinstance(image, bytes):
            return self._decode(image)
        pixels = image if self._image.layout == "hwc" else image.transpose(1, 2, 0)
        self._check_size(*pixels.shape[:2])
        return pixels if self._image.channels == "rgb" else pixels[..., ::-1]

    def _decode(self, data: bytes) -> Array:
        with open_image(data, f"image {self._key!r}") as file:
            self._check_size(file.height, file.width)
            return np.asarray(file if file.mode == "RGB" else file.convert("RGB"))

    def _check_size(self, height: int, width: int) -> None:
        if height * width > MAX_PIXELS:
            raise _too_large(f"image {self._key!r}")
        if not height * width or self._raw_size not in ((None, None), (height, width)):
            raise self._invalid(f"expected {self.spec}, got a height of {height}, width {width}")

    def _frame(self, pixels: Array) -> Array:
        image = self._image
        if image.flip is not None:
            pixels = np.flip(pixels, axis=int(image.flip == "horizontal"))
        if image.rotate:
            pixels = np.rot90(pixels, image.rotate // 90)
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
            return _resample(pixels, *image.resize, image.interpolation)
        ratio = max(pixels.shape[0] / image.resize[0], pixels.shape[1] / image.resize[1])
        height, width = (max(1, int(size / ratio)) for size in pixels.shape[:2])
        resized = _resample(pixels, height, width, image.interpolation)
        share = {"top_left": 0.0, "center": 0.5, "bottom_right": 1.0}[image.anchor]
        top, left = int((image.resize[0] - height) * share), int((image.resize[1] - width) * share)
        padded = np.zeros((*image.resize, 3), resized.dtype)
        padded[top : top + height, left : left + width] = resized
        return padded

    def _invalid(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"image {self._key!r}: {problem}")


@contextlib.contextmanager
def open_image(data: bytes, name: str) -> Generator[PIL.Image.Image]:
    """A JPEG or PNG file within the limits. Pillow decodes it when its pixels are first used."""
    try:
        with PIL.Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as file:
            if file.height * file.width > MAX_PIXELS:
                raise _too_large(name)
            if file.mode not in ("RGB", "RGBA", "L", "LA", "P"):
                raise InvalidInputError(f"{name}: expected 8 bits a channel, got mode {file.mode}")
            yield file
    except PIL.Image.DecompressionBombError:
        raise _too_large(name) from None
    except (OSError, SyntaxError, ValueError):
        raise InvalidInputError(f"{name}: the bytes aren't a whole JPEG or PNG file") from None


def _too_large(name: str) -> TooLargeError:
    return TooLargeError(f"{name} has over {MAX_PIXELS:,} pixels")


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


def _resample(pixels: Array, height: int, width: int, interpolation: str) -> Array:
    if interpolation in _FILTERS:
        source = PIL.Image.fromarray(np.ascontiguousarray(pixels))
        return np.asarray(source.resize((width, height), _FILTERS[interpolation]))
    # Pillow always antialiases. This samples at pixel centres, as torch and OpenCV do.
    for axis, size in enumerate((height, width)):
        last = pixels.shape[axis] - 1
        places = ((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
        below = places.astype(np.int64)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        above = np.minimum(below + 1, last)
        pixels = pixels.take(below, axis) * (1 - share) + pixels.take(above, axis) * share
    return pixels
