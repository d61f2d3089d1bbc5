"""Checks a model's reply, so that nothing broken reaches a robot."""

import numpy as np

from .errors import BrokenReplyError, listed
from .rows import Prediction, RowFault, any_in_row, marked
from .specs import Array, Specs, Tensors, describe


def non_finite_rows(tensors: Tensors) -> Array | None:
    """A mask of the rows with a NaN or an infinity, or None if there are none."""
    mask = None
    for values in tensors.values():
        if values.dtype.kind == "f" and np.count_nonzero(ok := np.isfinite(values)) != ok.size:
            rows = any_in_row(~ok)
            mask = rows if mask is None else mask | rows
    return mask


def with_broken_rows(prediction: Prediction, rows: Array, message: str) -> Prediction:
    """The prediction with the rows that a mask marks zeroed, and a fault for each."""
    actions = {key: values.copy() for key, values in prediction.actions.items()}
    for values in actions.values():
        values[rows] = 0
    new = np.flatnonzero(rows & ~marked(len(rows), prediction.faults)).tolist()
    faults = [*prediction.faults, *(RowFault(row, BrokenReplyError(message)) for row in new)]
    return prediction._replace(actions=actions, faults=sorted(faults, key=lambda fault: fault.row))


def check_layout(prediction: Prediction, num_rows: int, specs: Specs | None, frames: int) -> None:
    """Raises BrokenReplyError unless each row has a fault, or `frames` actions as declared."""
    if prediction.faults:
        rows = [fault.row for fault in prediction.faults]
        if rows != sorted(set(rows)) or rows[0] < 0 or rows[-1] >= num_rows:
            raise BrokenReplyError(f"the model's faults aren't in order among {num_rows} rows")
        if len(rows) == num_rows and not prediction.actions:
            return
    if not prediction.actions or (specs is not None and specs.keys() != prediction.actions.keys()):
        raise BrokenReplyError(
            f"expected the actions {listed(specs or ['any'])}, got {listed(prediction.actions)}"
        )
    for key, values in prediction.actions.items():
        spec, shape = None if specs is None else specs[key], values.shape
        if (
            spec is not None
            and shape == (num_rows, frames, *spec.shape)
            and values.dtype is spec.dtype
        ):
            continue
        kind = values.dtype.kind
        if (
            len(shape) < 2
            or shape[0] != num_rows
            or shape[1] < frames
            or kind not in "biuf"
            or (
                spec is not None
                and ((kind == "f") != (spec.dtype.kind == "f") or not spec.fits(shape[2:]))
            )
        ):
            raise BrokenReplyError(
                f"expected {num_rows} rows of at least {frames} frames of {spec or 'numbers'}, "
                f"but the model gave {describe(values.dtype, shape)}"
                + ". The horizon may be too long"
                * (len(shape) > 1 and shape[1] < frames)
            )
