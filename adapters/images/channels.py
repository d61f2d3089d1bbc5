"""How many channels an image has, as it comes and as the model takes it."""

import math

from ...core.errors import PolicyError
from ..bundle.manifest import Image

_COUNTS = {"gray": 1, "rgb": 3, "bgr": 3, "rgba": 4}


def settled(image: Image, shape: list[int] | None, fitting: int | None) -> str | int:
    """The image's `channels`, inferred if policy.toml leaves it out.

    `shape` is the raw image's, if declared, and `fitting` the count that the model has room for.
    """
    if image.channels is not None:
        return "rgb" if image.channels == 3 else image.channels
    if image.layout == "hw":
        return 1
    if shape is not None and len(shape) == 3:
        count = shape[image.layout.index("c")]
    else:
        count = 3 if image.model_channels else fitting or 3
    return "rgb" if count == 3 else count


def fitting_count(image: Image, model_shape: tuple[int, ...], history: int) -> int | None:
    """How many channels each of `history` images needs to fill the input. None if unclear."""
    if image.model_layout == "hw":
        return 1
    if len(model_shape) < 3:
        return None
    first, last = model_shape[-3], model_shape[-1]
    count, opposite = (first, last) if image.model_layout == "chw" else (last, first)
    if opposite == 3 and count > 4 * history:  # Far likelier a color image with the wrong layout.
        return None
    num_images = math.prod(model_shape[:-3])
    if num_images == history:
        return count
    return count // history if num_images == 1 and count % history == 0 else None


def raw_count(image: Image) -> int:
    channels = image.channels or "rgb"
    return channels if isinstance(channels, int) else _COUNTS[channels]


def model_count(image: Image) -> int:
    return raw_count(image) if image.model_channels is None else _COUNTS[image.model_channels]


def check(image: Image, where: str) -> None:
    if image.model_channels is not None and isinstance(image.channels, int):
        raise PolicyError(
            f"{where}.image: model_channels converts colors, so it needs channels = "
            f'"rgb", "bgr" or "rgba", not {image.channels}'
        )
    if image.layout == "hw" and raw_count(image) != 1:
        raise PolicyError(f'{where}.image: layout = "hw" is one channel, not {image.channels!r}')
    if image.model_layout == "hw" and model_count(image) != 1:
        raise PolicyError(
            f'{where}.image: model_layout = "hw" is one channel, but this makes '
            f'{model_count(image)}. model_channels = "gray" converts colors'
        )
