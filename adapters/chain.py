"""A sequence of declared operations on vectors, which observations and actions share."""

import contextlib
from collections.abc import Callable, Generator

import numpy as np

from ..core.errors import PolicyError
from ..core.specs import Array
from .bundle.manifest import Gripper, Normalize, Numbers, Rotation
from .bundle.statistics import Statistics


class Chain:
    """Operations along the last axis, applied in the order that they are added.

    Each method checks its declaration against the size so far, and does nothing for None.
    """

    def __init__(self, size: int, where: str, statistics: Statistics) -> None:
        self.size = size
        self.described: list[str] = []
        self._where = where
        self._statistics = statistics
        self._operations: list[Callable[[Array], Array]] = []

    def __call__(self, values: Array) -> Array:
        for operation in self._operations:
            values = operation(values)
        return values

    def slice(self, span: tuple[int, int] | None) -> None:
        if span is not None:
            start, stop = span
            if not start < stop <= self.size:
                raise self._error("slice", f"expected start < stop <= {self.size}, got {[*span]}")
            self._add(f"slice [{start}, {stop})", lambda x: x[..., start:stop], stop - start)

    def reorder(self, indices: list[int] | None) -> None:
        """Element i of the result is element indices[i]."""
        if indices is not None:
            if not indices or max(indices) >= self.size:
                raise self._error("reorder", f"expected indices from 0 to {self.size - 1}")
            order = np.array(indices)
            self._add("reorder", lambda x: x.take(order, -1), len(order))

    def place(self, indices: list[int] | None) -> None:
        """Element i goes to indices[i]."""
        if indices is not None:
            if sorted(indices) != list(range(self.size)):
                raise self._error("place", f"expected each of 0 to {self.size - 1} once")
            order = np.argsort(indices)
            self._add("place", lambda x: x.take(order, -1))

    def rotate(self, rotation: Rotation | None) -> None:
        if rotation is None:
            return
        from .rotations import converter  # SciPy is slow to import.

        with self._placing("rotation"):
            before, after, convert = converter(rotation.source, rotation.to)
        start, stop = rotation.at, rotation.at + before
        if stop > self.size:
            raise self._error(
                "rotation", f"{rotation.source} at {start} needs {stop} values, not {self.size}"
            )

        def apply(x: Array) -> Array:
            turned = convert(x[..., start:stop].reshape(-1, before)).reshape(*x.shape[:-1], after)
            return np.concatenate([x[..., :start], turned, x[..., stop:]], axis=-1)

        self._add(f"{rotation.source} to {rotation.to}", apply, self.size - before + after)

    def pad(self, size: int | None) -> None:
        if size is not None:
            if (added := size - self.size) < 0:
                raise self._error("pad_to", f"there are already {self.size} values")
            self._add(
                f"pad to {size}",
                lambda x: np.concatenate([x, np.zeros((*x.shape[:-1], added), x.dtype)], axis=-1),
                size,
            )

    def subtract(self, numbers: Numbers | None) -> None:
        self._elementwise("subtract", np.subtract, numbers)

    def scale(self, numbers: Numbers | None) -> None:
        self._elementwise("scale", np.multiply, numbers)

    def offset(self, numbers: Numbers | None) -> None:
        self._elementwise("offset", np.add, numbers)

    def normalize(self, normalize: Normalize | None) -> None:
        if normalize is not None:
            centre, spread = self._statistics_for("normalize", normalize)
            self._add(f"normalize by {normalize.method}", lambda x: (x - centre) / spread)

    def unnormalize(self, normalize: Normalize | None) -> None:
        if normalize is not None:
            centre, spread = self._statistics_for("unnormalize", normalize)
            self._add(f"unnormalize by {normalize.method}", lambda x: x * spread + centre)

    def threshold(self, gripper: Gripper | None) -> None:
        if gripper is None:
            return
        indices = np.atleast_1d(gripper.index)
        if not len(indices) or indices.min() < -self.size or indices.max() >= self.size:
            raise self._error("gripper", f"expected an index among {self.size} values")
        self.vector("gripper", [gripper.threshold + gripper.below + gripper.above] * self.size)
        chosen = np.isin(np.arange(self.size), indices % self.size)
        self._add(
            f"gripper threshold {gripper.threshold:g}",
            lambda x: np.where(
                chosen, np.where(x > gripper.threshold, gripper.above, gripper.below), x
            ),
        )

    def clip(self, bounds: tuple[Numbers, Numbers] | None) -> None:
        if bounds is not None:
            low, high = (self.vector("clip", bound, infinite=True) for bound in bounds)
            if not (low <= high).all():
                raise self._error("clip", "expected [low, high]")
            self._add(f"clip {_show(low)} to {_show(high)}", lambda x: x.clip(low, high))

    def vector(self, key: str, numbers: Numbers | Array, *, infinite: bool = False) -> Array:
        """One number, or one for each element, as float64[1] or float64[size]."""
        values = np.asarray(numbers, np.float64)
        if values.ndim and len(values) != self.size:
            raise self._error(key, f"expected one number or {self.size}, got {len(values)}")
        if not infinite and not np.isfinite(values).all():
            raise self._error(key, "expected finite numbers")
        return np.atleast_1d(values)

    def _elementwise(self, key: str, operation: np.ufunc, numbers: Numbers | None) -> None:
        if numbers is not None:
            operand = self.vector(key, numbers)
            self._add(f"{key} {_show(operand)}", lambda x: operation(x, operand))

    def _statistics_for(self, key: str, normalize: Normalize) -> tuple[Array, Array]:
        with self._placing(key):
            centre, spread = self._statistics.centre_and_spread(normalize)
        if len(centre) != self.size:
            raise self._error(key, f"the statistics are for {len(centre)} values, not {self.size}")
        return centre, spread

    def _add(self, text: str, operation: Callable[[Array], Array], size: int | None = None) -> None:
        self.described.append(text)
        self._operations.append(operation)
        self.size = size or self.size

    def _error(self, key: str, problem: str) -> PolicyError:
        return PolicyError(f"{self._where}.{key}: {problem}")

    @contextlib.contextmanager
    def _placing(self, key: str) -> Generator[None]:
        try:
            yield
        except ValueError as error:
            raise self._error(key, str(error)) from None


def _show(values: Array) -> str:
    return f"{values[0]:g}" if len(values) == 1 else f"[{len(values)} values]"
