"""One input of a model: the concatenation of its parts, with their history."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import replace as replace_keys

from ...core.episodes import Banks
from ...core.errors import PolicyError
from ...core.specs import Array, TensorSpec
from ..bundle.manifest import ARITHMETIC, Input, Part, Stage
from ..chain import Chain
from ..images import channels
from .history import Readings, Window
from .parts import Feature, Sources, add_arithmetic

MAX_WINDOW_VALUES = 2**26
_HISTORY_OPTIONS = ("stride", "start", "order")


@dataclass(slots=True, eq=False)
class Gathered:
    """The rows of one pass."""

    now: Readings
    past: Readings | None
    counts: Array | None
    """How many of the readings in `past` each row has."""
    banks: Banks | None
    last_action: Array | None = None
    """[rows, size]: the final action that ran last, or NaN at step 0. Only a guard needs it."""


class _Piece:
    """A feature, or a window over it."""

    def __init__(self, feature: Feature, stage: Stage, target: TensorSpec, where: str) -> None:
        self.feature = feature
        self.size = feature.size * stage.history
        self.text = feature.text
        self.window: Window | None = None
        if stage.history > 1:
            if self.size * stage.stride > MAX_WINDOW_VALUES:
                raise PolicyError(f"{where}: history spans over {MAX_WINDOW_VALUES:,} values")
            self.window = Window(
                feature.size,
                target.dtype,
                length=stage.history,
                stride=stage.stride,
                repeat_first=stage.start == "repeat",
                newest_first=stage.order == "newest_first",
            )
            self.text += f", history {stage.history} (stride {stage.stride}, start {stage.start})"
            self.text += ", newest first" * (stage.order == "newest_first")
        elif stray := stage.given(*_HISTORY_OPTIONS):
            raise PolicyError(f"{where}: {stray[0]} does nothing without history")

    def __call__(self, batch: Gathered) -> Array:
        now = self.feature.compute(batch.now)
        if self.window is None or batch.banks is None:
            return now
        past = None
        if batch.past is not None and batch.counts is not None:
            past = batch.counts, self.feature.compute(batch.past)
        return self.window.advance(batch.banks, batch.now.steps, now, past)


class InputAdapter:
    def __init__(self, name: str, declared: Input, target: TensorSpec, sources: Sources) -> None:
        """`target` is one row of the model's input. With no parts, the key `name` fills it."""
        where = f"inputs.{name}"
        self._dtype, self._shape = target.dtype, tuple(size or 1 for size in target.shape)
        parts = _with_sizes(declared.parts or (Part(source=name),), declared, self._shape)
        parts = _with_channels(parts, declared, self._shape)
        whole = declared.given(*ARITHMETIC, "history")
        if whole and any(part.history > 1 for part in parts):
            raise PolicyError(f"{where}: with {whole[0]} here, history belongs here, not on parts")
        if target.dtype.kind != "f" and any(
            stage.given(*ARITHMETIC) for stage in (declared, *parts)
        ):
            raise PolicyError(f"{where}: the model takes {target.dtype}, so arithmetic can't apply")

        widened = replace(target, dtype=np.dtype("f8"), coding=None)
        read_as = widened if declared.given(*ARITHMETIC) else target
        features: list[Feature] = []
        self._pieces: list[_Piece] = []
        for index, part in enumerate(parts):
            place = f"{where}.parts[{index}]"
            remembered = max(declared.history, part.history) > 1
            features.append(sources.feature(part, place, read_as, remembered=remembered))
            self._pieces.append(_Piece(features[-1], part, target, place))
        self.described = [f"{piece.size}: {piece.text}" for piece in self._pieces]
        if whole or declared.given(*_HISTORY_OPTIONS):
            joined = _joined(features, declared, sources, where)
            self._pieces = [_Piece(joined, declared, target, where)]
            self.described.append(self._pieces[0].text)
        self._check_layout(where, parts, declared)
        self._stacked = _stacked_channels(parts, declared, self._shape, where)
        self.features = [(p.feature, p.size // p.feature.size) for p in self._pieces]
        """The features that fill the input, in order, each with the length of its history."""
        self.history_bytes = sum(p.window.episode_bytes for p in self._pieces if p.window)
        self.reach = max((p.window.reach for p in self._pieces if p.window), default=0)
        (first, *others), remembers = features, self.history_bytes > 0
        self.lone_camera = None if others or whole or remembers else first.camera
        self.row_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._order = None
        kinds = {(part.history, part.stride, part.start, part.order) for part in parts}
        if others and parts[0].history > 1 and len(kinds) == 1 and not any(p.image for p in parts):
            # One window over all the parts costs far less than one for each.
            self._pieces = [
                _Piece(_joined(features, Input(), sources, where), parts[0], target, where)
            ]
            self._order = _part_by_part([feature.size for feature in features], parts[0].history)

    def __call__(self, batch: Gathered) -> Array:
        values = [piece(batch) for piece in self._pieces]
        if self._order is not None:
            return values[0].take(self._order, 1).reshape(-1, *self._shape)
        if self._stacked:
            return self._stack(values[0] if len(values) == 1 else np.concatenate(values, axis=1))
        if len(values) == 1:
            return np.ascontiguousarray(values[0], self._dtype).reshape(-1, *self._shape)
        joined = np.concatenate(values, axis=1, dtype=self._dtype, casting="unsafe")
        return joined.reshape(-1, *self._shape)

    def _stack(self, values: Array) -> Array:
        """From whole images, one after another, to their channels side by side in each pixel."""
        ends = np.cumsum(self._stacked[:-1]) * math.prod(self._shape[:-1])
        images = [
            image.reshape(len(values), *self._shape[:-1], -1)
            for image in np.split(values, ends, axis=1)
        ]
        return np.concatenate(images, axis=-1, dtype=self._dtype, casting="unsafe")

    def _check_layout(self, where: str, parts: tuple[Part, ...], declared: Input) -> None:
        sizes = [piece.size for piece in self._pieces]
        if sum(sizes) != math.prod(self._shape):
            raise PolicyError(
                f"{where}: the parts make {' + '.join(map(str, sizes))} values, "
                f"but the model takes {list(self._shape)}"
            )
        # Where the input has several axes, the right count of values could still be scrambled.
        axes = [size for size in self._shape if size != 1]
        history = max(stage.history for stage in (declared, *parts))
        if len(axes) > 1 and history > 1 and all(part.image is None for part in parts):
            if len(sizes) > 1:
                raise PolicyError(
                    f"{where}: the model takes {list(self._shape)}, one step after another, "
                    "so history belongs on the input, not on its parts"
                )
            if axes[0] % history:
                raise PolicyError(
                    f"{where}: history comes first, step by step, but the model takes "
                    f"{list(self._shape)}, whose first axis isn't {history} steps"
                )


def _part_by_part(sizes: list[int], history: int) -> Array:
    """Reorders a window of whole steps so that each part's history is together."""
    places = np.arange(history * sum(sizes)).reshape(history, -1)
    return np.concatenate([own.ravel() for own in np.split(places, np.cumsum(sizes)[:-1], axis=1)])


def _with_sizes(
    parts: tuple[Part, ...], declared: Input, shape: tuple[int, ...]
) -> tuple[Part, ...]:
    """Infers the size of an input's only part, if it just passes values on."""
    (part, *others), sizing = parts, ("size", "shape", "slice", "reorder", "rotation", "pad_to")
    if others or part.given(*sizing, "image", "previous_action", "step"):
        return parts
    history = declared.history * part.history
    if history > 1 and len(shape) > 1 and shape[0] == history:
        return (replace_keys(part, shape=list(shape[1:])),)
    if history > 1:
        return (replace_keys(part, size=max(1, math.prod(shape) // history)),)
    return (replace_keys(part, shape=list(shape)),)


def _with_channels(
    parts: tuple[Part, ...], declared: Input, shape: tuple[int, ...]
) -> tuple[Part, ...]:
    """Infers each image's channels. An input's only part gets one step's share of the input's."""

    def settled(part: Part) -> Part:
        if (image := part.image) is None:
            return part
        fitting = channels.fitting_count(image, shape, declared.history * part.history)
        found = channels.settled(image, part.shape, fitting if len(parts) == 1 else None)
        return replace_keys(part, image=replace_keys(image, channels=found))

    return tuple(map(settled, parts))


def _stacked_channels(
    parts: tuple[Part, ...], declared: Input, shape: tuple[int, ...], where: str
) -> list[int]:
    """If several channels-last images share the input's last axis, how many channels each has."""
    counts = declared.history * [
        channels.model_count(part.image)
        for part in parts
        if part.image is not None and part.image.model_layout == "hwc"
        for _ in range(part.history)
    ]
    if all(count == shape[-1] for count in counts):
        return []
    if sum(counts) != shape[-1] or math.prod(shape[:-3]) != 1:
        raise PolicyError(
            f"{where}: the hwc images have {' + '.join(map(str, counts))} channels, "
            f"but the model's input is {list(shape)}"
        )
    return counts


def _joined(features: list[Feature], declared: Input, sources: Sources, where: str) -> Feature:
    chain = Chain(sum(feature.size for feature in features), where, sources.statistics)
    add_arithmetic(chain, declared)
    return Feature(
        chain.size,
        lambda readings: chain(np.concatenate([f.compute(readings) for f in features], axis=1)),
        ", ".join(["together", *chain.described]),
    )
