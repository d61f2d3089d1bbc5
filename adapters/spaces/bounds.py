"""The last thing done to an action, for every client: it is checked, shaped and clipped."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.replies import check_layout, non_finite_rows, with_broken_rows
from ...core.rows import Prediction, any_in_row
from ...core.specs import Array, ModelSpec
from .fitting import Fit


class ActionFinisher:
    """Turns a model's prediction into one that the env can take."""

    def __init__(self, model: ModelSpec, fits: Sequence[Fit], *, frames: int, finite: bool) -> None:
        """`frames` is how many of a chunk's frames the client will need. `finite` says that the
        model has already checked its values for NaN and infinity.
        """
        self._finite = finite
        self._expected = model.actions or {fit.key: fit.taken for fit in fits} or None
        self._frames = model.chunk or frames
        self._limits = [_Limits(fit) for fit in fits]
        given = model.actions or {}
        self._adjusts = any(
            fit.key not in given
            or fit.convert
            or (fit.taken.bounds and not fit.in_range)
            or (fit.source, fit.taken.shape, fit.taken.dtype)
            != (fit.key, given[fit.key].shape, given[fit.key].dtype)
            for fit in fits
        )

    def __call__(self, prediction: Prediction, num_rows: int) -> Prediction:
        """Raises BrokenReplyError if the whole is malformed. A bad value is its row's fault."""
        check_layout(prediction, num_rows, self._expected, self._frames)
        if not self._finite and (rows := non_finite_rows(prediction.actions)) is not None:
            prediction = with_broken_rows(prediction, rows, "the action holds NaN or infinity")
        if not self._adjusts or not prediction.actions:
            return prediction

        actions: dict[str, Array] = {}
        outside = None
        for limits in self._limits:
            actions[limits.key], rows = limits.apply(prediction.actions[limits.source])
            if rows is not None:
                outside = rows if outside is None else outside | rows
        prediction = Prediction(actions, *prediction[1:])
        if outside is not None:
            return with_broken_rows(prediction, outside, "the action is out of its range")
        return prediction


class _Limits:
    def __init__(self, fit: Fit) -> None:
        self.source, self.key, self._fit = fit.source, fit.key, fit
        self._shape = tuple(size or 1 for size in fit.taken.shape)
        self._typed: dict[np.dtype[Any], tuple[Array, Array]] = {}

    def apply(self, values: Array) -> tuple[Array, Array | None]:
        """The values in the env's shape, and the rows that it can't take."""
        fit, outside = self._fit, None
        if fit.convert is not None:
            values = fit.convert(values.reshape(*values.shape[:2], -1))
        if values.shape[2:] != self._shape:
            values = values.reshape(*values.shape[:2], *self._shape)
        if fit.taken.bounds is not None and not fit.in_range:
            low, high = fit.taken.bounds
            if fit.taken.dtype.kind == "f":
                if values.dtype not in self._typed:
                    self._typed[values.dtype] = _round_inwards(low, high, values.dtype)
                low, high = self._typed[values.dtype]
                values = np.minimum(np.maximum(values, low), high)
            else:
                outside = (values < low) | (values > high)
        if fit.convert is not None:
            values = values.astype(fit.dtype, copy=False)
        if fit.taken.dtype.kind == "f" and values.itemsize > fit.taken.dtype.itemsize:
            outside = np.abs(values) > np.finfo(fit.taken.dtype).max  # It would become infinite.
        if outside is None or not np.count_nonzero(outside):
            return values, None
        return values, any_in_row(outside)


def _round_inwards(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The bounds in a narrower type, rounded inwards. Uniform ones become scalars, for speed."""
    low, high = (bound.min() if bound.min() == bound.max() else bound for bound in (low, high))
    with np.errstate(over="ignore"):
        lower, upper = low.astype(dtype), high.astype(dtype)
    return (
        np.where(lower < low, np.nextafter(lower, upper), lower),
        np.where(upper > high, np.nextafter(upper, lower), upper),
    )
