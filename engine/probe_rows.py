"""The rows that a Python model is probed with: real ones, and perturbed copies of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.specs import BYTES, Array, Tensors

_SCALES = (0.3, 0.5, 1.0, 0.1, 1.0, 2.0, 0.5, 1.0, 3.0, 0.05, 10.0)


def candidates(first: Tensors, others: Sequence[Tensors]) -> Iterator[list[Tensors]]:
    """For each row after the first, the variants to try in turn, since the model may refuse some.

    A perturbed row comes before the other real ones, which may all be the same.
    """
    rng = np.random.default_rng(0)
    for number, scale in enumerate(_SCALES):
        # The first adds only positive noise, for a slow model that refuses negative values.
        varied = {k: _varied(v, scale, rng, signed=number > 0) for k, v in first.items()}
        measured = {key: varied[key] for key, values in first.items() if _is_measured(values)}
        yield [varied, {**first, **measured}]
        if number == 0:
            yield from ([row] for row in others)


def same_row(a: Tensors, b: Tensors) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def _is_measured(values: Array) -> bool:
    """Floats and pixels may have any value. Ids, flags and text may have to be known ones."""
    return values.dtype.kind == "f" or (values.dtype == np.uint8 and values.ndim >= 3)


def _varied(values: Array, scale: float, rng: np.random.Generator, *, signed: bool) -> Array:
    if values.dtype == BYTES:  # An image file still decodes with bytes after its end.
        return np.array([values[0] + b" %d" % rng.integers(100)], BYTES)
    if values.dtype.kind == "f":
        noise = rng.standard_normal(values.shape) if signed else rng.random(values.shape)
        limit = np.finfo(values.dtype).max
        moved = values + scale * noise * np.maximum(np.abs(values), 1)
        return moved.clip(-limit, limit).astype(values.dtype)
    # Ids stay within those seen, or 1: on a GPU, one out of range breaks every later call.
    high = 255 if _is_measured(values) else int(values.max(initial=1))
    return rng.integers(0, high, values.shape, values.dtype, endpoint=True)
