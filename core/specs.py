"""What a model reads and returns, and what a client offers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidInputError

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = Mapping[str, Array]
ImageOrder: TypeAlias = Literal["hwc_rgb", "hwc_bgr", "chw_rgb", "chw_bgr", "hwc", "chw", "hw"]
"""The axes of a raw image and, if it has three channels, their colors."""
Coding: TypeAlias = Literal[
    "index",  # Choices counted from 0, whatever the env's first one is.
    "whole",  # Floats that have been rounded.
    "logits",  # Scores for a discrete env. For a continuous one, the action itself.
    "probabilities",
    "normalized",  # -1 and 1 stand for the env's bounds, where it has any.
    "clamped",  # The same, but never beyond them, so an env without bounds can't be served.
    "distribution",  # Logits for a discrete action; normalized means, then deviations, for others.
    "pixels",  # An observation from 0 to 255, channels first.
]

UNNAMED = ""
"""The key of an observation or action that is a bare array rather than a dict."""

BYTES = np.dtype(object)
"""The dtype of a tensor that has one byte string a row: an image file, or UTF-8 text."""


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """One row's value of an observation key or an action: no axis for rows or frames."""

    shape: tuple[int | None, ...]
    """None where any size is accepted."""
    dtype: np.dtype[Any]
    bounds: tuple[Array, Array] | None = None
    """Inclusive low and high, which broadcast to the shape. They may be infinite."""
    optional: bool = False
    """The model has a default for this observation."""
    history: bool = False
    """History rows carry this observation."""
    image: ImageOrder | None = None
    """The order of a raw camera image. Such an observation may also come as JPEG or PNG bytes."""
    squashed: bool = False
    """This action comes from a tanh, and no scaling is declared for it."""
    coding: Coding | None = None
    """How a model's values stand for an env's. A route converts them, so clients never see it."""

    def fits(self, shape: tuple[int | None, ...]) -> bool:
        """Whether a value of this shape will do. A scalar does for a shape of one element."""
        if len(shape) != len(self.shape):
            return {shape, self.shape} == {(), (1,)}
        return all(a is None or b is None or a == b for a, b in zip(shape, self.shape, strict=True))

    def __str__(self) -> str:
        if self.dtype == BYTES:
            return "bytes"
        return describe(self.dtype, self.shape)


Specs: TypeAlias = Mapping[str, TensorSpec]


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """What a model declares of itself. The defaults declare nothing."""

    observations: Specs | None = None
    """The keys that it reads; others are ignored. None if it takes anything."""
    actions: Specs | None = None
    chunk: int | None = None
    """Frames in each prediction."""
    horizon: int = 1
    """Frames to play from each chunk: the model's default or, on a route, what was agreed."""
    ensemble: float | None = None
    """The decay with which chunks are averaged, if they are: likewise a default, or agreed."""
    history_rows: int | None = None
    """A row need carry only its last this many history rows. None if it needs them all."""
    stateful: bool = True
    """It may keep state for each episode, so it needs to hear when episodes end."""
    state_bytes: int = 0
    """How much memory that takes for one episode."""
    recurrent: bool = False
    """The state of the model itself advances once a predict."""
    reads_previous_action: bool = False
    reads_step: bool = False
    limits_change: bool = False
    """A chunk's first frame is held close to the action that ran last."""
    continuous: bool = True
    """The mean of several actions is an action, so that chunks may be ensembled."""
    seeded: bool = True
    """It may read the rows' seeds."""
    reproducible: bool = True
    """False where it draws noise that a seed doesn't fix, and while it `awaits_probe`."""
    version: str | None = None
    """A hash of the policy's files."""
    findings: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """What was found and decided at load, as JSON values, for `motorpool inspect`."""

    @cached_property
    def awaits_probe(self) -> bool:
        """It is a Python model that declares no shapes and has yet to answer a row. Once it has,
        another spec replaces this one, with what the probe found.
        """
        return self.findings.get("probed") is False

    @cached_property
    def sole_key(self) -> str | None:
        """The key that a bare array stands for: the only required one."""
        required = [key for key, spec in (self.observations or {}).items() if not spec.optional]
        return required[0] if len(required) == 1 else None


@dataclass(frozen=True, eq=False)
class Spaces:
    """What an env emits and takes. None where the client doesn't say."""

    observations: Specs | None = None
    actions: Specs | None = None


@dataclass(frozen=True, kw_only=True)
class Playback:
    """How a client plays the chunks that a model returns."""

    horizon: int | None = None
    """Frames played from each chunk. None for the model's default."""
    prefetch: int = 0
    """The lead: how many steps before a chunk is needed it is asked for."""
    ensemble: float | None = None
    """Average every chunk that covers a step, the i-th oldest with weight exp(-ensemble * i).
    None for the model's default."""

    def __post_init__(self) -> None:
        for name, kind in (("horizon", Integral), ("prefetch", Integral), ("ensemble", Real)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind | NoneType):
                wanted = "a decay, such as 0.01, or None" if kind is Real else "a whole number"
                raise InvalidInputError(f"{name} must be {wanted}, not {value!r}")
        if self.horizon is not None and not 1 <= self.horizon < 2**31:
            raise InvalidInputError(f"horizon must be a number of frames, not {self.horizon}")
        if not 0 <= self.prefetch < 2**31:
            raise InvalidInputError(f"prefetch must be a number of steps, not {self.prefetch}")
        if self.ensemble is not None and not -1 <= self.ensemble <= 1:
            raise InvalidInputError(
                f"ensemble must be from -1 to 1 (ACT uses 0.01), not {self.ensemble}"
            )


@dataclass(frozen=True)
class Terms:
    """What a client opens a route with."""

    spaces: Spaces = field(default_factory=Spaces)
    playback: Playback = field(default_factory=Playback)
    pin_version: bool = False


def describe(dtype: np.dtype[Any] | str, shape: Sequence[int | None]) -> str:
    """A type and shape as messages show them, such as float32[3, any]."""
    return f"{dtype}[{', '.join('any' if size is None else str(size) for size in shape)}]"


def describe_all(specs: Specs) -> str:
    shown = (f"{key!r} {spec}" if key else str(spec) for key, spec in specs.items())
    return ", ".join(shown) or "nothing"
