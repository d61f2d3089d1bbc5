"""One input of a model: the concatenation of its parts, with their history."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import replace as replace_keys

from ..core.episodes import Cells
from ..core.errors import PolicyError
from ..core.specs import Array, TensorSpec
from .chain import Chain
from .history import Frames, Window
from .manifest import ARITHMETIC, Input, Part, Stage
from .parts import Feature, Sources, add_arithmetic

MAX_WINDOW_VALUES = 2**26


@dataclass(slots=True, eq=False)
class Batch:
    """The rows of one pass."""

    now: Frames
    past: Frames | None
    counts: Array | None
    """How many of the frames in `past` each row has."""
    cells: Cells | None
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
            )
            self.text += f", history {stage.history} (stride {stage.stride}, start {stage.start})"
        elif stray := stage.given("stride", "start"):
            raise PolicyError(f"{where}: {stray[0]} does nothing without history")

    def __call__(self, batch: Batch) -> Array:
        now = self.feature.compute(batch.now)
        if self.window is None or batch.cells is None:
            return now
        past = None
        if batch.past is not None and batch.counts is not None:
            past = batch.counts, self.feature.compute(batch.past)
        return self.window.advance(batch.cells, batch.now.steps, now, past)


class InputAdapter:
    def __init__(self, name: str, declared: Input, target: TensorSpec, sources: Sources) -> None:
        """`target` is one row of the model's input. With no parts, the key `name` fills it."""
        where = f"inputs.{name}"
        self._dtype, self._shape = target.dtype, tuple(size or 1 for size in target.shape)
        parts = _with_sizes(declared.parts or (Part(source=name),), declared, self._shape)
        whole = declared.given(*ARITHMETIC, "history")
        if whole and any(part.history > 1 for part in parts):
            raise PolicyError(f"{where}: with {whole[0]} here, history belongs here, not on parts")
        if target.dtype.kind != "f" and any(
            stage.given(*ARITHMETIC) for stage in (declared, *parts)
        ):
            raise PolicyError(f"{where}: the model takes {target.dtype}, so arithmetic can't apply")

        read_as = replace(target, dtype=np.dtype("f8")) if declared.given(*ARITHMETIC) else target
        features: list[Feature] = []
        self._pieces: list[_Piece] = []
        for index, part in enumerate(parts):
            place = f"{where}.parts[{index}]"
            remembered = max(declared.history, part.history) > 1
            features.append(sources.feature(part, place, read_as, remembered=remembered))
            self._pieces.append(_Piece(features[-1], part, target, place))
        self.described = [f"{piece.size}: {piece.text}" for piece in self._pieces]
        if whole or declared.given("stride", "start"):
            joined = _joined(features, declared, sources, where)
            self._pieces = [_Piece(joined, declared, target, where)]
            self.described.append(self._pieces[0].text)
        self._check_layout(where, parts, declared)
        self.features = [(p.feature, p.size // p.feature.size) for p in self._pieces]
        """Those that fill the input, in order, each with the length of its history."""
        self.history_bytes = sum(p.window.episode_bytes for p in self._pieces if p.window)
        self.reach = max((p.window.reach for p in self._pieces if p.window), default=0)
        (first, *others), remembers = features, self.history_bytes > 0
        self.lone_camera = None if others or whole or remembers else first.camera
        self.row_bytes = math.prod(self._shape) * self._dtype.itemsize

    def __call__(self, batch: Batch) -> Array:
        values = [piece(batch) for piece in self._pieces]
        if len(values) == 1:
            return np.ascontiguousarray(values[0], self._dtype).reshape(-1, *self._shape)
        joined = np.concatenate(values, axis=1, dtype=self._dtype, casting="unsafe")
        return joined.reshape(-1, *self._shape)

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
                    f"{where}: history comes first, oldest to newest, but the model takes "
                    f"{list(self._shape)}, whose first axis isn't {history} steps"
                )


def _with_sizes(
    parts: tuple[Part, ...], declared: Input, shape: tuple[int, ...]
) -> tuple[Part, ...]:
    """A lone part that only passes values on needs no size: it has a step's share of the input."""
    (part, *others), sizing = parts, ("size", "shape", "slice", "reorder", "rotation", "pad_to")
    if others or part.given(*sizing, "image", "previous_action", "step"):
        return parts
    history = declared.history * part.history
    if history > 1 and len(shape) > 1 and shape[0] == history:
        return (replace_keys(part, shape=list(shape[1:])),)
    if history > 1:
        return (replace_keys(part, size=max(1, math.prod(shape) // history)),)
    return (replace_keys(part, shape=list(shape)),)


def _joined(features: list[Feature], declared: Input, sources: Sources, where: str) -> Feature:
    chain = Chain(sum(feature.size for feature in features), where, sources.statistics)
    add_arithmetic(chain, declared)
    return Feature(
        chain.size,
        lambda frames: chain(np.concatenate([f.compute(frames) for f in features], axis=1)),
        ", ".join(["together", *chain.described]),
    )
