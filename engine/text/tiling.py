"""How SmolVLM is shown an image in a chat: as tiles, each with its place, and then whole."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps

from ...adapters.images.files import open_image
from ...core.errors import PolicyError
from ...core.specs import Array
from ..kv import Deferred, Embeddings
from .vision import VisionTower

MARK = "<image>"
"""What the chat template writes in an image's place."""
_AROUND = "<fake_token_around_image>"


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: int


class Tiling(msgspec.Struct, frozen=True, kw_only=True):
    """Named as in preprocessor_config.json."""

    size: _Edge
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    do_image_splitting: bool = True
    resample: PIL.Image.Resampling = PIL.Image.Resampling.LANCZOS
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tiling":
        try:
            return msgspec.convert(config, cls)
        except msgspec.ValidationError as error:
            raise PolicyError(f"this image processor isn't implemented: {error}") from None

    def pieces(self, file: bytes, name: str, tower: VisionTower) -> Iterator[str | Deferred]:
        """What stands for a JPEG or PNG file. Only its header is read until a tile is needed."""
        edge = tower.shape.image_size
        with open_image(file, name) as image:
            sideways = image.getexif().get(PIL.ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = (image.height, image.width) if sideways else image.size
        scaled, (columns, rows) = self._layout(size, edge)

        @functools.cache
        def canvas() -> PIL.Image.Image:
            with open_image(file, name) as image:
                PIL.ImageOps.exif_transpose(image, in_place=True)  # Phones store photos sideways.
                resized = image.convert("RGB").resize(scaled, self.resample)
            return resized.resize((columns * edge, rows * edge), self.resample)

        def encode(box: tuple[int, int, int, int] | None) -> Embeddings:
            tile = canvas().crop(box) if box else canvas().resize((edge, edge), self.resample)
            return Embeddings(tower.encode(self._normalised(tile)))

        def deferred(box: tuple[int, int, int, int] | None) -> Deferred:
            return Deferred(tower.shape.num_cells, functools.partial(encode, box))

        if rows * columns > 1:
            for row in range(rows):
                for column in range(columns):
                    left, top = column * edge, row * edge
                    yield f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
                    yield deferred((left, top, left + edge, top + edge))
                yield "\n"
            yield "\n"
        yield from (f"{_AROUND}<global-img>", deferred(None), _AROUND)

    def _layout(self, size: tuple[int, int], edge: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size that it is first scaled to, and how many tiles that makes across and down."""
        wide, longest = size[0] >= size[1], self.size.longest_edge

        def across(length: int, like: tuple[int, int]) -> int:
            aspect = like[0] / like[1]
            return int(length / aspect if wide else length * aspect)

        def oriented(long: int, short: int) -> tuple[int, int]:
            return (long, max(short, 1)) if wide else (max(short, 1), long)

        scaled = oriented(longest, 2 * math.ceil(across(longest, size) / 2))
        tiles = math.ceil(longest / edge) if self.do_image_splitting else 1
        return scaled, oriented(tiles, math.ceil(across(tiles * edge, scaled) / edge))

    def _normalised(self, tile: PIL.Image.Image) -> Array:
        pixels = (np.asarray(tile) / 255 - self.image_mean) / self.image_std
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
