"""The last thing done to an action, for every client: it is checked, shaped and clipped."""

from typing import Any

import numpy as np

from ..core.replies import check_layout, non_finite_rows, with_broken_rows
from ..core.rows import Prediction, any_in_row
from ..core.specs import Array, ModelSpec, TensorSpec
from .matching import pair_actions


class ActionGuard:
    """Turns a model's prediction into one that the env can take."""

    def __init__(self, model: ModelSpec, route: ModelSpec, *, frames: int, finite: bool) -> None:
        """`frames` is how many of a chunk's frames the client will need. `finite` vouches for
        the model's values.
        """
        self._finite = finite
        self._expected = model.actions or route.actions
        self._frames = model.chunk or frames
        self._limits: dict[str, _Limits] = {}
        if self._expected is not None and route.actions is not None:
            for key, env_key in pair_actions(self._expected, route.actions).items():
                self._limits[key] = _Limits(env_key, route.actions[env_key])
        given = model.actions or {}
        self._adjusts = any(
            key not in given
            or limits.spec.bounds
            or (limits.key, limits.spec.shape) != (key, given[key].shape)
            for key, limits in self._limits.items()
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
        for key, limits in self._limits.items():
            actions[limits.key], rows = limits.apply(prediction.actions[key])
            if rows is not None:
                outside = rows if outside is None else outside | rows
        prediction = Prediction(actions, *prediction[1:])
        if outside is not None:
            return with_broken_rows(prediction, outside, "a discrete action is out of its range")
        return prediction


class _Limits:
    def __init__(self, key: str, spec: TensorSpec) -> None:
        self.key = key
        self.spec = spec
        self._typed: dict[np.dtype[Any], tuple[Array, Array]] = {}

    def apply(self, values: Array) -> tuple[Array, Array | None]:
        """The values in the env's shape and, if discrete, the rows that are out of range."""
        if values.shape[2:] != self.spec.shape:
            values = values.reshape(*values.shape[:2], *(size or 1 for size in self.spec.shape))
        if self.spec.bounds is None:
            return values, None
        if values.dtype.kind == "f":
            if values.dtype not in self._typed:
                self._typed[values.dtype] = _round_inwards(*self.spec.bounds, values.dtype)
            low, high = self._typed[values.dtype]
            return np.minimum(np.maximum(values, low), high), None
        outside = (values < self.spec.bounds[0]) | (values > self.spec.bounds[1])
        if not np.count_nonzero(outside):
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
