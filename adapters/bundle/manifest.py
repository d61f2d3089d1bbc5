"""The schema of policy.toml. docs/bundles.md says what each key does."""

import functools
import json
import tomllib
from math import inf
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import msgspec
from msgspec import Meta, field

from ...core.errors import PolicyError, listed, nearest

MAX_MANIFEST_BYTES = 2**20
_MAX_JSON_BYTES = 2**28

Numbers: TypeAlias = float | list[float]
Names: TypeAlias = str | Annotated[list[str], Meta(min_length=1)]
Count: TypeAlias = Annotated[int, Meta(ge=1, le=2**24)]
Index: TypeAlias = Annotated[int, Meta(ge=0, le=2**24)]
Span: TypeAlias = Annotated[int, Meta(ge=1, le=1024)]
Pixels: TypeAlias = Annotated[int, Meta(ge=0, le=8192)]

_fields = functools.cache(msgspec.structs.fields)  # It evaluates the annotations at each call.


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def given(self, *names: str) -> list[str]:
        """The keys, of these or of all, that aren't at their defaults, as the file spells them."""
        return [
            info.encode_name
            for info in _fields(type(self))
            if (info.name in names or not names) and getattr(self, info.name) != info.default
        ]

    def describe(self) -> str:
        """The keys that are given, with their values."""
        values = msgspec.to_builtins(self)
        return ", ".join(f"{key} {values[key]!r}" for key in self.given())


class Normalize(Table, frozen=True, kw_only=True):
    method: Literal["mean_std", "min_max", "quantile"]
    key: str = ""
    epsilon: Annotated[float, Meta(ge=0)] = 1e-8


class Rotation(Table, frozen=True, kw_only=True):
    source: str = field(name="from")
    to: str
    at: Index = 0


class Image(Table, frozen=True, kw_only=True):
    layout: Literal["hwc", "chw", "hw"] = "hwc"
    channels: Literal["rgb", "bgr", "rgba"] | Span | None = None
    flip: Literal["vertical", "horizontal"] | None = None
    rotate: Literal[0, 90, 180, 270] = 0
    crop: list[Pixels] | None = None
    resize: tuple[Pixels, Pixels] | None = None
    fit: Literal["stretch", "pad"] | None = None
    anchor: Literal["center", "top_left", "bottom_right"] = "center"
    interpolation: Literal["bilinear", "bilinear_no_antialias", "bicubic", "lanczos", "nearest"] = (
        "bilinear"
    )
    model_layout: Literal["hwc", "chw", "hw"]
    model_channels: Literal["rgb", "bgr", "gray"] | None = None
    range: tuple[float, float]


class Stage(Table, frozen=True, kw_only=True):
    """What a part and a whole input have in common."""

    shape: list[Count] | None = None
    subtract: Numbers | None = None
    scale: Numbers | None = None
    offset: Numbers | None = None
    normalize: Normalize | None = None
    clip: tuple[Numbers, Numbers] | None = None
    history: Span = 1
    stride: Span = 1
    start: Literal["repeat", "zeros"] = "repeat"
    order: Literal["oldest_first", "newest_first"] = "oldest_first"


ARITHMETIC = ("subtract", "scale", "offset", "normalize", "clip")


class Part(Stage, frozen=True, kw_only=True):
    source: str | None = field(name="from", default=None)
    previous_action: bool = False
    step: bool = False
    constant: Numbers | None = None
    noise: Literal["normal", "uniform", "gumbel"] | None = None

    size: Count | None = None
    default: Numbers | Literal["step", "first_step"] | None = None
    round_to: Literal["float32"] | None = None
    image: Image | None = None
    slice: tuple[Index, Count] | None = None
    reorder: list[Index] | None = None
    rotation: Rotation | None = None
    pad_to: Count | None = None


class Input(Stage, frozen=True, kw_only=True):
    parts: tuple[Part, ...] = ()
    state: str | None = None
    dtype: Literal["float32", "float64", "int64", "uint8", "bool"] | None = None


class Gripper(Table, frozen=True, kw_only=True):
    index: int | list[int]
    threshold: float
    below: float
    above: float


class Action(Table, frozen=True, kw_only=True):
    output: str | Annotated[list[str], Meta(min_length=2)] | None = None
    chunk: bool | None = None
    slice: tuple[Index, Count] | None = None
    choose: Literal["argmax", "sample"] | None = None
    branches: Annotated[list[Count], Meta(min_length=1)] | None = None
    unnormalize: Normalize | None = None
    scale: Numbers | None = None
    offset: Numbers | None = None
    reorder: list[Index] | None = None
    place: list[Index] | None = None
    relative_to: Part | None = None
    rotation: Rotation | None = None
    gripper: Gripper | None = None
    clip: tuple[Numbers, Numbers] | None = None
    round: bool = False

    @property
    def outputs(self) -> list[str]:
        return [self.output] if isinstance(self.output, str) else self.output or []


class Meaning(Table, frozen=True, kw_only=True):
    kind: Literal["absolute", "delta", "logits", "probabilities", "choice"] | None = None
    units: str | None = None


class Declarations(Table, frozen=True, kw_only=True):
    """The part of a profile that its author writes."""

    source: str | None = None
    output: Meaning = Meaning()
    action: Meaning = Meaning()
    atol: Annotated[float, Meta(ge=0, le=1e6)] = 1e-4
    rtol: Annotated[float, Meta(ge=0, le=1)] = 1e-4
    temperature: Annotated[float, Meta(gt=0, le=100)] = 1.0


class Decoder(Table, frozen=True, kw_only=True):
    int8: bool = False
    num_cells: Count | None = None
    reuse: bool = True


class Code(Table, frozen=True, kw_only=True):
    """How values are written as tokens."""

    bins: tuple[Index, Index] | None = None
    numbers: Annotated[int, Meta(ge=1, le=99_999)] | None = None
    range: tuple[float, float] = (-1.0, 1.0)
    separator: Annotated[str, Meta(pattern=r"^\D{1,8}$")] = " "


class Segment(Code, frozen=True, kw_only=True):
    text: str | None = None
    source: str | None = field(name="from", default=None)
    image: str | None = None
    state: str | None = None

    ends_with: str = ""
    keep_first: Count | None = None
    keep_last: Count | None = None
    size: Count | None = None
    projection: str | None = None

    scale: float = 1.0
    bidirectional: bool = False
    each_step: bool = False


class Context(Table, frozen=True, kw_only=True):
    max_steps: Annotated[int, Meta(ge=2, le=1024)]
    when_full: Literal["slide", "restart", "error"]


class Tokens(Code, frozen=True, kw_only=True):
    frames: Span = 1
    size: Span


class Guard(Table, frozen=True, kw_only=True):
    low: Numbers = -inf
    high: Numbers = inf
    max_change: Numbers = inf
    budget: Annotated[int, Meta(ge=0, le=2**16)] = 1024


class Denoiser(Table, frozen=True, kw_only=True):
    encoder: str
    steps: Annotated[int, Meta(ge=1, le=10_000)]
    first_frame: Index = 0


class Manifest(Table, frozen=True, kw_only=True):
    format: Literal[1] = 1
    model: Names
    links: dict[str, Names] = {}
    statistics: str | None = None
    horizon: Span | None = None
    ensemble: Annotated[float, Meta(ge=-1, le=1)] | None = None
    frozen_state: Literal["carry", "keep"] | None = None
    inputs: dict[str, Input] = {}
    action: Action = Action()
    decoder: Decoder | None = None
    prompt: tuple[Segment, ...] = ()
    context: Context | None = None
    tokens: Tokens | None = None
    guard: Guard | None = None
    denoiser: Denoiser | None = None
    profile: Declarations = Declarations()

    @property
    def models(self) -> list[str]:
        """In the order that they run."""
        return [self.model] if isinstance(self.model, str) else self.model


_NEEDS = {"prompt": "decoder", "context": "prompt", "tokens": "prompt", "guard": "tokens"}


def read_text(path: Path, *, max_bytes: int) -> str:
    """A text file of a bundle, the same whether or not a Windows editor saved it."""
    try:
        if path.stat().st_size > max_bytes:
            raise PolicyError(f"{path} is over the limit of {max_bytes:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PolicyError(f"{path} can't be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise PolicyError(f"{path} isn't UTF-8 ({error}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, max_bytes=_MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path} isn't JSON: {error}") from None
    if not isinstance(value, dict):
        raise PolicyError(f"{path} must hold a JSON object")
    return value


def read_manifest(path: Path) -> Manifest:
    try:
        document = tomllib.loads(read_text(path, max_bytes=MAX_MANIFEST_BYTES))
        _check(document, Manifest, "")
        _check_sections({key for key, value in document.items() if value != []})
        manifest = msgspec.convert(document, Manifest)
        _check_models(manifest)
        return manifest
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: {error}") from None


def _check_models(manifest: Manifest) -> None:
    models = manifest.models
    if len(models) == 1 and manifest.links:
        raise ValueError("[links] does nothing unless model is a list of several files")
    if len(models) > 1 and (sections := manifest.given("decoder", "denoiser")):
        raise ValueError(f"with [{sections[0]}], model is one file")
    if len(set(models)) < len(models):
        raise ValueError("model lists a file twice. To run it twice, list a copy of it")


def _check_sections(given: set[str]) -> None:
    for section, needed in _NEEDS.items():
        if section in given and needed not in given:
            raise ValueError(f"[{section}] does nothing without {needed}")
    if "prompt" in given and len(given & {"tokens", "denoiser"}) != 1:
        raise ValueError("a prompt needs [tokens], which says how the output becomes actions")
    stray = given - {"format", "model", "decoder", "profile"}
    if "decoder" in given and "prompt" not in given and stray:
        raise ValueError(f"{min(stray)} doesn't apply to a language model that has no [[prompt]]")


def _check(table: Any, kind: type[Table], where: str) -> None:
    """Finds the first mistake. msgspec wouldn't say which input it is in, or what is valid."""
    fields = {info.encode_name: info for info in msgspec.structs.fields(kind)}
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table, with the keys {listed(fields)}")
    quoting = '. A name with a dot needs quotes, as in [inputs."a.b"]' * (kind is Input)
    for key, value in table.items():
        if key not in fields:
            place = f"in {where}" if where else "at the top"
            raise ValueError(f"unknown key {key!r} {place}: {nearest(key, fields)}{quoting}")
        place, wanted = f"{where}.{key}".lstrip("."), fields[key].type
        members = get_args(wanted) if get_origin(wanted) in (Union, UnionType) else [wanted]
        inner = next((m for m in members if isinstance(m, type) and issubclass(m, Table)), None)
        choices = [str(c) for m in members if get_origin(m) is Literal for c in get_args(m)]
        if key == "inputs" and isinstance(value, dict):
            for name, declared in value.items():
                _check(declared, Input, f"inputs.{name}")
        elif key in ("parts", "prompt"):
            if not isinstance(value, list):
                item = "part" if key == "parts" else "segment"
                raise ValueError(f"{place} is a list: start each {item} with [[{place}]]")
            for index, part in enumerate(value):
                _check(part, get_args(wanted)[0], f"{place}[{index}]")
        elif inner is not None:
            _check(value, inner, place)
        else:
            try:
                msgspec.convert(value, wanted)
            except msgspec.ValidationError as error:
                why = nearest(str(value), choices) if choices else f"{error}{quoting}"
                why += ". Or give a number, from 1 to 1024" * (key == "channels")
                raise ValueError(f"{place} can't be {str(value)[:60]!r}: {why}") from None
    if missing := [key for key, info in fields.items() if info.required and key not in table]:
        raise ValueError(f"{where or 'the top of the file'} needs {listed(missing)}")
