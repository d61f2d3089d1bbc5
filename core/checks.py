"""Checks a request against what a model reads, before any state is touched."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np

from .errors import InvalidInputError, listed
from .ids import EPISODE_ID, format_episode_id
from .replies import non_finite_rows
from .rows import History, PredictRequest, RowFault, any_in_row
from .specs import BYTES, UNNAMED, Array, ModelSpec, Tensors, TensorSpec, describe, describe_all

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_FLOAT32 = np.dtype(np.float32)
_MANY_EPISODES = 128
_FLOAT32_MAX = np.array([np.finfo(np.float32).max])  # An array, so that float16 is widened to it.


def check_request(request: PredictRequest, spec: ModelSpec) -> PredictRequest:
    """A new request with just the keys that the model reads, under its names and in its types.

    Raises InvalidInputError, naming the field.
    """
    episodes, steps, num_rows = request.episodes, request.steps, request.episodes.size
    if not num_rows:
        raise InvalidInputError("episode_ids: a request needs at least one row")
    _check_column("episode_ids", episodes, EPISODE_ID, num_rows)
    _check_column("steps", steps, _INT64, num_rows)
    if num_rows > 1 and has_repeats(episodes):
        ids, counts = np.unique(episodes, return_counts=True)
        twice = format_episode_id(ids[counts.argmax()])
        raise InvalidInputError(f"episode_ids: {twice} is in more than one row")
    # Steps are counted up and subtracted from, so they must stay far from where int64 wraps.
    if steps.item() >> 48 if num_rows == 1 else np.count_nonzero(steps >> 48):
        raise InvalidInputError("steps: expected numbers from 0 to 2^48")
    if request.seeds is not None:
        _check_column("seeds", request.seeds, _UINT64, num_rows)
    if request.played is not None:
        _check_column("played", request.played, _INT64, num_rows)

    observations = check_observations(request.observations, spec, num_rows)
    history = request.history and _check_history(request.history, spec, num_rows)
    return PredictRequest(episodes, steps, observations, request.seeds, request.played, history)


def check_observations(
    given: Tensors, spec: ModelSpec, num_rows: int, *, history: bool = False, widen: bool = True
) -> Tensors:
    """The keys that the model reads, in its types. Without `widen`, float32 may stay so."""
    if spec.observations is None:
        for key, values in given.items():
            _check_rows(key, values, num_rows)
        return given

    checked: dict[str, Array] = {}
    for key, tensor in spec.observations.items():
        if history and not tensor.history:
            continue
        values = given.get(key)
        if values is None and key == spec.sole_key:
            values = given.get(UNNAMED)
        if values is None:
            if tensor.optional:
                check_spelling(key, given.keys() - spec.observations.keys())
                continue
            came = "one array with no name" if UNNAMED in given else listed(given)
            raise InvalidInputError(
                f"{'history ' * history}observation {key!r} is missing. "
                f"The model reads {describe_all(spec.observations)}; got {came}"
            )
        if values.shape != (num_rows, *tensor.shape):
            values = _convert(key, values, tensor, num_rows)
        elif values.dtype != tensor.dtype:
            if not values.dtype.kind == tensor.dtype.kind == "f":
                values = _convert(key, values, tensor, num_rows)
            elif widen or values.dtype is not _FLOAT32 or tensor.dtype.itemsize < 4:
                values = values.astype(tensor.dtype)
        checked[key] = values
    return checked


def check_spelling(optional: str, unread: Iterable[str]) -> None:
    """Refuses a key that was likely meant for an optional one, whose default would hide that."""
    alike = [key for key in unread if abs(len(key) - len(optional)) <= 1]
    if alike and (close := difflib.get_close_matches(optional, alike, n=1, cutoff=0.9)):
        raise InvalidInputError(
            f"observation {close[0]!r} isn't read, but the optional {optional!r} is. Rename it"
        )


def has_repeats(episodes: Array) -> bool:
    if len(episodes) >= _MANY_EPISODES:
        # Ids end in random bytes, so these nearly always tell them apart, at a tenth of the cost.
        ends = np.sort(np.ascontiguousarray(episodes).view(np.uint64)[1::2])
        if not np.count_nonzero(ends[1:] == ends[:-1]):
            return False
    return len(set(episodes.tolist())) < len(episodes)


def type_mismatch(given: np.dtype[Any], wanted: TensorSpec) -> str | None:
    """Why values of this type can't be converted to what the model reads, if they can't."""
    if wanted.image is not None:
        return None if given in (np.uint8, BYTES) else "an image is uint8, or JPEG or PNG bytes"
    if BYTES in (given, wanted.dtype):
        return None if given == wanted.dtype else "numbers and bytes don't convert"
    if given.kind not in ("biuf" if wanted.dtype.kind == "f" else "biu"):
        return "converting would lose information"
    if given == np.uint8 and wanted.dtype.kind == "f" and len(wanted.shape) >= 3:
        return (
            "pixels aren't converted by guess: send floats in the range used in training, "
            "or declare the image in policy.toml"
        )
    return None


def all_finite(request: PredictRequest) -> bool:
    """Whether its observations and history are. It is the only look at them that most get."""
    for values in request.observations.values():
        if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) != values.size:
            return False
    return request.history is None or non_finite_rows(request.history.observations) is None


def float32_faults(observations: Tensors) -> list[RowFault]:
    """A fault for each row that would be infinite as float32, for a model that declares nothing."""
    found: dict[int, RowFault] = {}
    for key, values in observations.items():
        if values.dtype.kind == "f" and np.count_nonzero(huge := np.abs(values) > _FLOAT32_MAX):
            error = infinity_error(_name(key), _FLOAT32_MAX.dtype)
            found |= {r: RowFault(r, error) for r in np.flatnonzero(any_in_row(huge)).tolist()}
    return [found[row] for row in sorted(found)]


def infinity_error(
    what: str, dtype: np.dtype[Any], *, history_step: int | None = None
) -> InvalidInputError:
    holds = "holds" if history_step is None else "held"
    when = "" if history_step is None else f" at step {history_step}, which its history needs"
    return InvalidInputError(
        f"{what} {holds} infinity, or overflows {dtype}{when}, and nothing is seen to bound it. "
        "Send a finite value, or declare `clip` for it in policy.toml"
    )


def nan_faults(request: PredictRequest) -> list[RowFault]:
    """A fault for each row with a NaN in its observation or history.

    The outputs wouldn't tell: a ReLU or an argmax turns NaN into an ordinary number.
    """
    found = {row: f"{_name(key)} holds NaN" for row, key in _nan_rows(request.observations).items()}
    if request.history is not None and (past := _nan_rows(request.history.observations)):
        owners = request.history.owners()
        for row, key in reversed(past.items()):
            step = request.history.steps[row]
            found[int(owners[row])] = (
                f"{_name(key)} held NaN at step {step}, which its history needs"
            )
    return [RowFault(row, InvalidInputError(found[row])) for row in sorted(found)]


def _nan_rows(observations: Tensors) -> dict[int, str]:
    found: dict[int, str] = {}
    for key, values in observations.items():
        if values.dtype.kind == "f" and np.count_nonzero(nan := np.isnan(values)):
            rows = np.flatnonzero(any_in_row(nan))
            found |= dict.fromkeys(rows.tolist(), key)
    return found


def _name(key: str) -> str:
    return f"observation {key!r}" if key else "the observation"


def _check_column(name: str, column: Array, dtype: np.dtype[Any], length: int) -> None:
    if column.dtype != dtype or column.shape != (length,):
        raise InvalidInputError(
            f"{name}: expected {describe(dtype, (length,))}, "
            f"got {describe(column.dtype, column.shape)}"
        )


def _check_rows(key: str, values: Array, num_rows: int) -> None:
    if values.shape[:1] != (num_rows,):
        raise InvalidInputError(
            f"{_name(key)}: expected a leading axis of {num_rows}, one entry a row, "
            f"got {describe(values.dtype, values.shape)}"
        )
    if values.dtype.kind not in "biuf" and not (
        values.dtype == BYTES and values.ndim == 1 and all(isinstance(v, bytes) for v in values)
    ):
        raise InvalidInputError(f"{_name(key)}: expected numbers, or bytes, got {values.dtype}")


def _convert(key: str, values: Array, tensor: TensorSpec, num_rows: int) -> Array:
    _check_rows(key, values, num_rows)
    shape = values.shape[1:]
    reason = type_mismatch(values.dtype, tensor)
    if reason is None and values.dtype == BYTES:
        return values
    if reason is not None or not tensor.fits(shape):
        raise InvalidInputError(
            f"{_name(key)}: expected {tensor} for each row, got {describe(values.dtype, shape)}"
            + (f" ({reason})" if reason else "")
        )
    converted = values.astype(tensor.dtype, copy=False)
    if tensor.dtype.kind != "f" and converted is not values and (converted != values).any():
        raise InvalidInputError(f"{_name(key)}: some values don't fit in {tensor.dtype}")
    if len(shape) != len(tensor.shape):
        return converted.reshape(num_rows, *[1] * len(tensor.shape))
    return converted


def _check_history(history: History, spec: ModelSpec, num_rows: int) -> History | None:
    _check_column("history.counts", history.counts, _INT64, num_rows)
    total = history.steps.size
    if history.counts.min() < 0 or history.counts.max() > total or history.counts.sum() != total:
        raise InvalidInputError(f"history.counts: they must add up to the {total} history.steps")
    if not total:
        return None
    _check_column("history.steps", history.steps, _INT64, total)
    _check_column("history.played", history.played, _INT64, total)
    observations = check_observations(history.observations, spec, total, history=True)
    return History(history.counts, history.steps, observations, history.played)
