"""The last thing done to an action, for every client: it is checked, shaped and clipped."""

from typing import Any

import numpy as np

from ..core.replies import check_layout, non_finite_rows, with_broken_rows
from ..core.rows import Prediction, any_in_row
from ..core.specs import Array, ModelSpec
from .fitting import Fit, fit_actions


class ActionGuard:
    """Turns a model's prediction into one that the env can take."""

    def __init__(self, model: ModelSpec, route: ModelSpec, *, frames: int, finite: bool) -> None:
        """`frames` is how many of a chunk's frames the client will need. `finite` vouches for
        the model's values.
        """
        self._finite = finite
        self._expected = model.actions or route.actions
        self._frames = model.chunk or frames
        fits = [] if route.actions is None else fit_actions(model.actions, route.actions)
        self._limits = [_Limits(fit) for fit in fits]
        given = model.actions or {}
        self._adjusts = any(
            fit.key not in given
            or fit.convert
            or (fit.spec.bounds and not fit.in_range)
            or (fit.source, fit.spec.shape, fit.spec.dtype)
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
        self.source, self.key, self._convert = fit.source, fit.key, fit.convert
        self._shape, self._dtype = tuple(size or 1 for size in fit.spec.shape), fit.spec.dtype
        self._clip = self._range = None
        if self._dtype.kind != "f":
            self._range = None if fit.in_range else fit.spec.bounds
        elif fit.spec.bounds is not None:
            self._clip = _round_inwards(*fit.spec.bounds, self._dtype)

    def apply(self, values: Array) -> tuple[Array, Array | None]:
        """The values in the env's shape and type and, if discrete, the rows out of range."""
        if self._convert is not None:
            values = self._convert(values.reshape(*values.shape[:2], -1))
        if values.shape[2:] != self._shape:
            values = values.reshape(*values.shape[:2], *self._shape)
        if self._clip is not None:
            if values.dtype.itemsize < self._dtype.itemsize:
                values = values.astype(self._dtype)
            values = np.minimum(np.maximum(values, self._clip[0]), self._clip[1])
        outside = None
        if self._range is not None:
            outside = (values < self._range[0]) | (values > self._range[1])
        if values.dtype != self._dtype:
            with np.errstate(over="ignore", invalid="ignore"):
                exact, values = values, values.astype(self._dtype)
            # A narrower type wraps integers round, and makes infinities of large floats.
            lost = ~np.isfinite(values) if self._dtype.kind == "f" else values != exact
            outside = lost if outside is None else outside | lost
        if outside is None or not np.count_nonzero(outside):
            return values, None
        return values, any_in_row(outside)


def _round_inwards(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The bounds in a narrower type, never outside the true ones; as scalars, which are quicker."""
    low, high = (bound.min() if bound.min() == bound.max() else bound for bound in (low, high))
    with np.errstate(over="ignore"):
        lower, upper = low.astype(dtype), high.astype(dtype)
    return (
        np.where(lower < low, np.nextafter(lower, upper), lower),
        np.where(upper > high, np.nextafter(upper, lower), upper),
    )
