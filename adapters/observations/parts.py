"""Parts: where each piece of a model's input comes from, and what is done to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ...core.errors import PolicyError, listed
from ...core.specs import Array, TensorSpec
from ..bundle.manifest import ARITHMETIC, Part, Stage
from ..bundle.statistics import Statistics
from ..chain import Chain
from ..images import channels
from . import noise
from .history import Readings

if TYPE_CHECKING:
    from ..images.camera import Camera

_SOURCES = ("source", "previous_action", "step", "constant", "noise")
_STEP_DEFAULTS: dict[str, Callable[[Array], Array]] = {
    "step": lambda steps: steps,
    "first_step": lambda steps: steps == 0,
}


@dataclass(frozen=True)
class Feature:
    """A value of one step."""

    size: int
    compute: Callable[[Readings], Array]
    """Gives [n, size]."""
    text: str
    camera: "Camera | None" = None


class Sources:
    """Builds parts, and notes what they read."""

    def __init__(self, statistics: Statistics, *, action_size: int | None) -> None:
        """`action_size` is that of one frame of the model's output, if it has just one output."""
        self.statistics = statistics
        self._action_size = action_size
        self.observations: dict[str, TensorSpec] = {}
        self.defaults: dict[str, Callable[[Array], Array]] = {}
        """For each optional key, its value at these steps."""
        self.cameras: dict[Camera, bool] = {}
        """For each camera, whether history rows pass through it too."""
        self.seeded = False
        self.reads_previous_action = False
        self.reads_step = False

    def feature(self, part: Part, where: str, target: TensorSpec, *, remembered: bool) -> Feature:
        """`target` has the shape of the model's input, and the type to read observations in."""
        if len(kinds := part.given(*_SOURCES)) != 1:
            raise PolicyError(
                f"{where}: a part has one of from, previous_action, step, constant and noise; "
                f"this has {listed(kinds)}"
            )
        if part.size is not None and part.shape is not None:
            raise PolicyError(f"{where}: give size or shape, not both")
        if part.source is None and (stray := part.given("default", "image", "round_to")):
            raise PolicyError(f"{where}: {stray[0]} needs an observation, in `from`")
        if part.image is not None:
            return self._image(part, where, target, remembered)

        if part.source is None:
            origin = self._computed(part, where)
        else:
            origin = self._observed(part, where, target, remembered)
        chain = Chain(origin.size, where, self.statistics)
        chain.slice(part.slice)
        chain.reorder(part.reorder)
        chain.rotate(part.rotation)
        chain.pad(part.pad_to)
        add_arithmetic(chain, part)
        text = ", ".join([origin.text, *chain.described])
        return Feature(chain.size, lambda readings: chain(origin.compute(readings)), text)

    def _observed(self, part: Part, where: str, target: TensorSpec, remembered: bool) -> Feature:
        key, size, dtype = str(part.source), _declared_size(part, where), target.dtype
        shape = (size,) if part.shape is None else tuple(part.shape)
        if part.given(*ARITHMETIC, "rotation"):
            dtype = np.dtype(np.float64)  # So that it is rounded once, at the end.
        dtype = np.dtype(part.round_to or dtype)
        optional = part.default is not None
        untouched = shape == target.shape and {*part.given()} == {"shape", "from"}
        coding = target.coding if untouched and not remembered else None
        spec = TensorSpec(shape, dtype, optional=optional, history=remembered, coding=coding)
        self._reads(key, spec, where)
        text = f"observation {key!r}"
        if isinstance(part.default, str):
            self.defaults[key], self.reads_step = _STEP_DEFAULTS[part.default], True
            text += f" (by default {'the step' if part.default == 'step' else '1 at step 0 only'})"
        elif part.default is not None:
            default = Chain(size, where, self.statistics).vector("default", part.default)
            values = np.broadcast_to(default, size).reshape(shape)
            self.defaults[key] = lambda _: values
            text += f" (by default {part.default})"
        if part.round_to is None:
            return Feature(
                size, lambda readings: readings.observations[key].reshape(-1, size), text
            )
        # Another part may have it read in a wider type.
        return Feature(size, lambda f: f.observations[key].reshape(-1, size).astype(dtype), text)

    def _computed(self, part: Part, where: str) -> Feature:
        if part.step:
            _check_size(part, 1, where)
            self.reads_step = True
            return Feature(1, lambda readings: readings.steps[:, None], "the step")
        if part.previous_action:
            if self._action_size is None:
                raise PolicyError(f"{where}: previous_action needs a model with one action output")
            _check_size(part, self._action_size, where)
            self.reads_previous_action = True
            return Feature(
                self._action_size, lambda f: np.asarray(f.previous_action), "last action"
            )
        if part.constant is not None:
            sized = part.given("size", "shape")
            size = _declared_size(part, where) if sized else max(1, np.size(part.constant))
            values = Chain(size, where, self.statistics).vector("constant", part.constant)
            return Feature(
                size, lambda f: np.broadcast_to(values, (len(f.steps), size)), "constant"
            )
        kind, size = str(part.noise), _declared_size(part, where)
        self.seeded = True
        return Feature(
            size,
            lambda readings: noise.draw(
                kind, where, np.asarray(readings.seeds), readings.steps, size
            ),
            f"{kind} noise",
        )

    def _image(self, part: Part, where: str, target: TensorSpec, remembered: bool) -> Feature:
        from ..images.camera import Camera  # Only bundles with images pay for importing OpenCV.

        assert part.image is not None
        if stray := part.given(
            "size", "default", "slice", "reorder", "rotation", "pad_to", "round_to"
        ):
            raise PolicyError(f"{where}: {stray[0]} doesn't apply to an image")
        key = str(part.source)
        per_channel = Chain(channels.model_count(part.image), where, self.statistics)
        add_arithmetic(per_channel, part)
        if target.dtype.kind != "f" and (per_channel.described or part.image.range != (0, 255)):
            raise PolicyError(f"{where}: the model takes {target.dtype}, so set range = [0, 255]")
        camera = Camera(
            key,
            part.image,
            shape=part.shape,
            model_shape=tuple(size or 1 for size in target.shape),
            per_channel=per_channel,
            floats=target.dtype.kind == "f",
            where=where,
        )
        self._reads(key, replace(camera.spec, history=remembered), where)
        self.cameras[camera] = remembered
        rounded = target.dtype.kind != "f" and camera.table is None

        def compute(readings: Readings) -> Array:
            values = readings.images[camera].reshape(-1, camera.size)
            return values.round() if rounded else values

        text = ", ".join([f"observation {key!r}", *camera.describe()])
        return Feature(camera.size, compute, text, camera)

    def _reads(self, key: str, spec: TensorSpec, where: str) -> None:
        known = self.observations.setdefault(key, spec)
        if (known.shape, known.image, known.optional) != (spec.shape, spec.image, spec.optional):
            raise PolicyError(
                f"{where}: every part that reads {key!r} must declare it alike, "
                f"but one has {known} and this has {spec}, or their defaults differ"
            )
        dtype = np.result_type(known.dtype, spec.dtype)
        self.observations[key] = replace(spec, dtype=dtype, history=known.history or spec.history)


def add_arithmetic(chain: Chain, stage: Stage) -> None:
    chain.subtract(stage.subtract)
    chain.scale(stage.scale)
    chain.offset(stage.offset)
    chain.normalize(stage.normalize)
    chain.clip(stage.clip)


def _declared_size(part: Part, where: str) -> int:
    if part.shape is not None:
        return math.prod(part.shape)
    if part.size is None:
        raise PolicyError(
            f"{where}: `size` is missing: how many values there are, before any slice"
        )
    return part.size


def _check_size(part: Part, size: int, where: str) -> None:
    if part.given("size", "shape") and _declared_size(part, where) != size:
        raise PolicyError(f"{where}.size: expected {size}, got {_declared_size(part, where)}")
