"""Proves that a batched graph gives each row what the original gives it alone."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.errors import PolicyError
from ...core.specs import Array, Tensors, describe
from .graph import Port
from .session import Session, brief

# Large values saturate a network and small ones barely move it. Either can hide mixed rows.
_SCALES = (1.0, 0.1, 3.0, 0.5, 10.0)


class UnprovenError(Exception):
    """Says why batching couldn't be shown to be right."""


class Probes:
    """Random rows, and the original graph's outputs for each."""

    def __init__(
        self, original: Session, ports: Sequence[Port], outputs: Sequence[str], *, count: int
    ) -> None:
        self._inputs: list[dict[str, Array]] = []
        self._outputs: list[dict[str, Array]] = []
        rng, failure = np.random.default_rng(0), None
        for index in range(count):
            row = {port.name: _probe(port, index, rng) for port in ports}
            try:
                answer = original.run(row, outputs)
            except Exception as error:  # Random values may be illegal, as an index for example.
                failure = error
            else:
                self._inputs.append(row)
                self._outputs.append({name: values.copy() for name, values in answer.items()})
        if not self._outputs:
            raise PolicyError(f"the model doesn't run: {failure}")

    @property
    def example(self) -> Mapping[str, Array]:
        """The outputs for one row."""
        return self._outputs[0]

    @property
    def count(self) -> int:
        return len(self._inputs)

    def stacked(self, rows: Sequence[int]) -> tuple[Tensors, Tensors]:
        """These probes' inputs and outputs, each along a new first axis. Rows wrap around."""
        chosen = np.array(rows) % self.count
        inputs, outputs = (
            {name: np.stack([row[name] for row in side])[chosen] for name in side[0]}
            for side in (self._inputs, self._outputs)
        )
        return inputs, outputs

    def batch(self, ports: Sequence[Port], rows: Sequence[int]) -> dict[str, Array]:
        """Inputs for a batch of these probes. Row numbers wrap around."""
        chosen = [self._inputs[row % self.count] for row in rows]
        if len(chosen) == 1:
            return chosen[0]
        return {
            port.name: np.concatenate([row[port.name] for row in chosen], port.batch_axis or 0)
            for port in ports
        }

    def prove(
        self, batched: Session, ports: Sequence[Port], axes: Mapping[str, int], tolerance: float
    ) -> float:
        """The largest difference, as a share of its output's size. Raises UnprovenError.

        `axes` gives each output's batch axis.
        """
        count, largest = self.count, 0.0
        trials = [(range(count), False), (range(count - 1, -1, -2), False), ([count // 2], False)]
        for rows, beside_outlier in (*trials, (range(count), True)):
            inputs = self.batch(ports, [*rows, *[1] * beside_outlier])
            if beside_outlier:
                _make_last_row_an_outlier(inputs, ports)
            try:
                outputs = batched.run(inputs, [*axes])
            except Exception as error:
                if beside_outlier:
                    continue  # It may be an illegal value, which is no fault of the batching.
                raise UnprovenError(f"it fails at batch {len(rows)}: {brief(error)}") from None
            for name, axis in axes.items():
                got = outputs[name]
                if beside_outlier:
                    got = got.reshape(count + 1, -1)[:-1] if axis == 0 else np.delete(got, -1, axis)
                if (share := self._difference(name, got, axis, rows)) > tolerance:
                    where = (
                        "beside a row of large values"
                        if beside_outlier
                        else f"at batch {len(rows)}"
                    )
                    raise UnprovenError(
                        f"{where}, {name!r} differs from single runs by {share:.2g} of its size"
                    )
                largest = max(largest, share)
        return largest

    def check_telling(self, actions: Sequence[str]) -> None:
        """Raises UnprovenError if the probes couldn't show rows being swapped."""
        for name in actions:
            finite = [row[name] for row in self._outputs if np.isfinite(row[name]).all()]
            if len({values.tobytes() for values in finite}) < 2:
                raise UnprovenError(f"random observations don't give different values of {name!r}")

    def _difference(self, name: str, got: Array, axis: int, rows: Sequence[int]) -> float:
        singles = [self._outputs[row][name] for row in rows]
        if any(single.shape != singles[0].shape for single in singles):
            raise UnprovenError(f"the shape of {name!r} depends on the observation")
        expected = np.concatenate(singles, axis) if axis else np.stack(singles)
        if got.size != expected.size:
            raise UnprovenError(
                f"at batch {len(rows)}, {name!r} is {describe(got.dtype, got.shape)}"
            )
        return difference(got, expected)


def difference(got: Array, expected: Array) -> float:
    """The largest, as a share of the expected values' size. Whole numbers must be equal."""
    exact = expected.dtype.kind != "f"
    got, expected = got.reshape(expected.shape).astype("f8"), expected.astype("f8")
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    if not differs.any():
        return 0.0
    if exact:
        return np.inf
    size = np.abs(expected[np.isfinite(expected)]).max(initial=np.finfo("f4").tiny)
    gaps = np.abs(got[differs] - expected[differs]) / size
    return float(np.where(np.isnan(gaps), np.inf, gaps).max())


def _make_last_row_an_outlier(inputs: Mapping[str, Array], ports: Sequence[Port]) -> None:
    """Some graphs mix rows only past a threshold, as by clipping the whole batch's norm."""
    for port in ports:
        if port.dtype.kind == "f":
            np.moveaxis(inputs[port.name], port.batch_axis or 0, 0)[-1:] *= min(
                1e6, np.finfo(port.dtype).max / 100
            )


def _probe(port: Port, index: int, rng: np.random.Generator) -> Array:
    if port.dtype.kind != "f":
        values = rng.integers(256 if port.dtype == np.uint8 else 2, size=port.shape)
    elif "mask" in port.name:
        values = rng.random(port.shape) < 0.8
    elif index % 3 == 0:
        values = rng.random(port.shape)  # Some inputs, such as images, are never negative.
    else:
        values = rng.normal(scale=_SCALES[index % len(_SCALES)], size=port.shape)
    return np.asarray(values, port.dtype)
