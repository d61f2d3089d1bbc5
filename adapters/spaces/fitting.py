"""Works out how a model's actions become an env's, as the env's space and the trainer define it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...core.specs import Array, Specs, TensorSpec, describe_all
from ..choices import best_in_branches

_Convert = Callable[[Array], Array]
_BINARY_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5}


class MisfitError(Exception):
    """Says why the env can't take the model's actions, and what to declare."""


@dataclass(frozen=True)
class Fit:
    """Where one of the env's actions comes from."""

    source: str
    """The model's key."""
    given: TensorSpec | None
    """None if the model doesn't declare it."""
    key: str
    taken: TensorSpec
    convert: _Convert | None = None
    """Applied to [rows, frames, values], before shaping and clipping."""
    in_range: bool = False
    """The action is within the env's bounds by construction, so it needs no check."""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type that the action is sent in: the model's, unless it is converted to integers."""
        if self.given is None or (self.convert is not None and self.taken.dtype.kind != "f"):
            return self.taken.dtype
        return self.given.dtype


def fit_actions(given: Specs | None, taken: Specs | None) -> list[Fit]:
    """One for each action that a client gets. Raises MisfitError."""
    if taken is None:
        return [_as_it_is(key, spec) for key, spec in (given or {}).items()]
    if not taken or any(None in spec.shape or spec.dtype.hasobject for spec in taken.values()):
        raise MisfitError("the env's actions must be numbers of a fixed shape")
    if given is None:
        return [Fit(key, None, key, spec) for key, spec in taken.items()]
    # Checked first, since a client's spec may be far too large to make arrays of.
    if sum(map(_size, taken.values())) > sum(map(_size, given.values())):
        raise MisfitError(
            f"the env takes {describe_all(taken)}, but the policy gives {describe_all(given)}"
        )
    if len(given) == 1:
        ((source, output),) = given.items()
        if len(taken) > 1:
            return _split(source, output, taken)
        return [_fit(source, output, key, spec) for key, spec in taken.items()]
    if given.keys() != taken.keys():
        raise MisfitError("the policy's actions and the env's have different names")
    return [_fit(key, output, key, taken[key]) for key, output in given.items()]


def _as_it_is(key: str, given: TensorSpec) -> Fit:
    """For a client that doesn't say what its env takes."""
    if given.coding == "clamped":
        given = replace(given, bounds=(np.array(-1.0), np.array(1.0)))
    return Fit(key, given, key, given, in_range=given.coding == "index")


def _split(source: str, given: TensorSpec, taken: Specs) -> list[Fit]:
    """One vector for a Tuple or Dict space: the values of each of its leaves in turn."""
    keys = sorted(taken, key=_alphabetical)
    widths = [_width(given, taken[key]) for key in keys]
    if len(_axes(given)) > 1 or sum(widths) != _size(given):
        raise MisfitError(f"the env takes {describe_all(taken)}, but the policy gives {given}")
    # RLlib sorts a Dict's keys, but Gymnasium flattens them in the order in which they were given.
    if keys != [*taken] and given.coding != "distribution":
        raise MisfitError(
            f"the policy gives one vector, which may hold the env's actions as {[*taken]} or as "
            f"{keys}. Give the env a Tuple or flat action space, in the order used in training"
        )
    floats = {spec.dtype.kind == "f" for spec in taken.values()}
    if len(floats) > 1 and given.dtype.kind == "f" and given.coding in (None, "whole"):
        raise MisfitError(
            f"the env takes {describe_all(taken)}, but the policy gives one vector of floats, and "
            "`round` would round the continuous values too. Give the model an output for each of "
            "a Dict's keys, and list those as [action] output"
        )
    fits: list[Fit] = []
    for key, width, stop in zip(keys, widths, np.cumsum(widths).tolist(), strict=True):
        columns = slice(stop - width, stop)
        bounds = given.bounds and tuple(_flat(bound, given)[columns] for bound in given.bounds)
        fit = _fit(source, replace(given, shape=(width,), bounds=bounds), key, taken[key])
        fits.append(replace(fit, convert=_of_columns(columns, fit.convert)))
    return fits


def _alphabetical(key: str) -> list[str]:
    """A sort key for a leaf's path. Numbers sort by value, so a Tuple's items keep their order."""
    return [name.zfill(9) if name.isdecimal() else name for name in key.split("/")]


def _of_columns(columns: slice, convert: _Convert | None) -> _Convert:
    if convert is None:
        return lambda values: np.ascontiguousarray(values[..., columns])
    return lambda values: convert(values[..., columns])


def _width(given: TensorSpec, taken: TensorSpec) -> int:
    """How many of the model's values make this action."""
    if given.coding not in ("distribution", *_BINARY_THRESHOLDS):
        return _size(taken)
    if taken.dtype.kind == "f":
        return _size(taken) * (2 if given.coding == "distribution" else 1)
    return sum(_counts(taken)) or _size(taken)


def _fit(source: str, given: TensorSpec, key: str, taken: TensorSpec) -> Fit:
    if taken.dtype.kind == "f":
        return Fit(source, given, key, taken, _continuous(given, taken))
    if given.dtype.kind == "f" and given.coding not in ("index", "whole"):
        return Fit(source, given, key, taken, _chosen(given, taken), in_range=True)
    _check_shape(given, taken)
    if taken.bounds is None:
        return Fit(source, given, key, taken, np.rint if given.dtype.kind == "f" else None)
    low, high = (_flat(bound, taken) for bound in taken.bounds)
    if given.coding == "whole":
        return Fit(source, given, key, taken, lambda values: np.clip(values, low, high))
    if given.bounds is None:
        return Fit(source, given, key, taken)
    first, last = (_flat(bound, given) for bound in given.bounds)
    counted = given.coding == "index"
    start = np.where(np.isfinite(low), low, 0).astype(np.int64) * counted
    if np.any(first + start != low) or np.any(last + start != high):
        raise MisfitError(f"the policy chooses {_span(first, last)}, not {_span(low, high)}")
    shifts = start.any() or given.dtype.kind == "f"
    return Fit(
        source, given, key, taken, (lambda v: v + start) if shifts else None, in_range=counted
    )


def _chosen(given: TensorSpec, taken: TensorSpec) -> _Convert:
    """From floats to a discrete action."""
    counts, size = _counts(taken), _size(given)
    scored = given.coding in ("distribution", *_BINARY_THRESHOLDS) and len(_axes(given)) <= 1
    if scored and taken.bounds is not None and size == sum(counts):
        start = _flat(taken.bounds[0], taken).astype(np.int64)
        return lambda scores: best_in_branches(scores, counts) + start
    threshold = _BINARY_THRESHOLDS.get(given.coding or "")
    is_multi_binary = taken.dtype == np.int8 and {*counts} == {2}
    if threshold is not None and is_multi_binary and size == _size(taken):
        return lambda scores: scores > threshold

    advice = ""
    if size == sum(counts):
        branches = f", with branches = {counts}" if taken.shape else ""
        advice = (
            ". If those are logits or probabilities, say which as [profile] output.kind, and "
            f"set [action] choose{branches}"
        )
    elif size == _size(taken):
        advice = ". If those are amounts, and the nearest is meant, set [action] round = true"
    raise MisfitError(_mismatch(given, taken) + advice)


def _continuous(given: TensorSpec, taken: TensorSpec) -> _Convert | None:
    size = _size(taken)
    if given.dtype.kind != "f":
        raise MisfitError(_mismatch(given, taken))
    low, high = (_flat(bound, taken) for bound in taken.bounds or (-np.inf, np.inf))
    if given.coding == "distribution" and _axes(given) == [2 * size]:
        return _of_columns(slice(size), _stretch(low, high))
    _check_shape(given, taken)
    bounded = np.isfinite(low).all() and np.isfinite(high).all()
    if given.coding == "clamped" and not bounded:
        raise MisfitError(
            "rl_games clamps this action to ±1 and stretches it over the env's bounds, but the "
            f"env's run {_span(low, high)}. Under [action] in policy.toml, declare `scale` and "
            "`clip` for the bounds that it was trained with, or scale = 1 if it was trained with "
            "clip_actions: False"
        )
    if given.coding in ("normalized", "clamped") and bounded:
        return _stretch(low, high)
    if given.squashed and np.any(np.isfinite(low) & (low != -1) | np.isfinite(high) & (high != 1)):
        stretch = f"{_scaling(low, high)} stretch it over the env's bounds; " if bounded else ""
        raise MisfitError(
            f"the policy's action ends in tanh, so it runs from -1 to 1, but the env's runs "
            f"{_span(low, high)}. Declare the scaling used in training under [action] in "
            f"policy.toml: {stretch}scale = 1 leaves it as it is"
        )
    return None


def _stretch(low: Array, high: Array) -> _Convert | None:
    """From ±1 to these bounds. Clipping to them afterwards is the same as clamping before."""
    if not np.isfinite([low, high]).all() or (np.all(low == -1) and np.all(high == 1)):
        return None
    scale, offset = (high - low) / 2, (high + low) / 2
    return lambda values: values * scale + offset


def _check_shape(given: TensorSpec, taken: TensorSpec) -> None:
    """Trainers flatten a space of several axes. Any other change of shape could scramble it."""
    ours, theirs, size = _axes(given), _axes(taken), _size(taken)
    if ours in (theirs, [size]):
        return
    advice = ""
    if ours == [2 * size] and given.dtype.kind == taken.dtype.kind == "f":
        low, high = (_flat(bound, taken) for bound in taken.bounds or (-np.inf, np.inf))
        scaling = f", {_scaling(low, high)}" if np.isfinite([low, high]).all() else ""
        advice = (
            ". If those are the means and log deviations of RLlib's PPO, with its default "
            f"normalize_actions, set [action] slice = [0, {size}]{scaling}"
        )
    if len(ours) > len(theirs) and ours[1:] == theirs and len(given.shape) > len(taken.shape):
        advice += ". If that is a chunk, set [action] chunk = true"
    raise MisfitError(_mismatch(given, taken) + advice)


def _counts(taken: TensorSpec) -> list[int]:
    """How many choices each value of a discrete action has. Empty if it is unbounded."""
    if taken.bounds is None:
        return []
    low, high = (_flat(bound, taken) for bound in taken.bounds)
    return [int(count) for count in high - low + 1] if np.isfinite([low, high]).all() else []


def _axes(spec: TensorSpec) -> list[int | None]:
    return [size for size in spec.shape if size != 1]


def _size(spec: TensorSpec) -> int:
    return math.prod(size or 1 for size in spec.shape)


def _flat(bound: Array | float, spec: TensorSpec) -> Array:
    """A bound for each of the spec's values."""
    return np.broadcast_to(bound, [size or 1 for size in spec.shape]).astype(np.float64).ravel()


def _mismatch(given: TensorSpec, taken: TensorSpec) -> str:
    return f"the env takes {taken}, but the policy gives {given}"


def _scaling(low: Array, high: Array) -> str:
    return f"scale = {_numbers((high - low) / 2)} and offset = {_numbers((high + low) / 2)}"


def _span(low: Array, high: Array) -> str:
    return f"from {_numbers(low)} to {_numbers(high)}"


def _numbers(values: Array) -> str:
    texts = [f"{value:.7g}" for value in values[:64]]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
