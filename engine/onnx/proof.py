"""Checks that a batched graph gives each row what the original gives it alone.

The rules that batched it keep rows apart by construction. This is the second line, against a wrong
rule or a kernel that treats a batch otherwise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from ...core.errors import PolicyError
from ...core.rows import take
from ...core.specs import Array, Tensors, describe
from .graph import Port
from .session import Session, brief

# Large values saturate a network and small ones barely move it. Either can hide mixed rows.
_SCALES = (1.0, 0.1, 3.0, 0.5, 10.0)
_EXTREME = 1e6
_CHOOSING_OPS = ("ArgMax", "ArgMin", "Hardmax", "TopK")


class UnprovenError(Exception):
    """Says why batching couldn't be shown to be right."""


class _Probe(NamedTuple):
    inputs: Tensors
    outputs: Tensors


def before_choices(graph: onnx.GraphProto) -> list[str]:
    """The scores that choices are made from. A choice would hide most of a difference in them."""
    made = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    return [n.input[0] for n in graph.node if n.op_type in _CHOOSING_OPS and n.input[0] in made]


class Probes:
    """Random rows, and the original graph's outputs for each."""

    def __init__(
        self, original: Session, ports: Sequence[Port], outputs: Sequence[str], *, count: int
    ) -> None:
        self._names, failures = [*dict.fromkeys(outputs)], list[str]()

        def answered(*rows: Tensors) -> list[_Probe]:
            probes: list[_Probe] = []
            for row in rows:
                try:
                    answer = original.run(row, self._names)
                except Exception as error:  # Random values may be illegal, as an index for example.
                    failures.append(str(error))
                else:
                    probes.append(_Probe(row, {k: values.copy() for k, values in answer.items()}))
            return probes

        rng = np.random.default_rng(0)
        rows = [{port.name: probe(port, index, rng) for port in ports} for index in range(count)]
        self._ordinary = answered(*rows)
        if not self._ordinary:
            raise PolicyError(f"the model doesn't run: {failures[-1]}")
        self._zeros = answered({name: np.zeros_like(values) for name, values in rows[0].items()})
        self._extremes = answered(
            {name: _extreme(v) for name, v in self._ordinary[-1].inputs.items()}
        )

    @property
    def valid_row(self) -> Tensors:
        """Inputs that the original takes."""
        return self._ordinary[0].inputs

    @property
    def example(self) -> Mapping[str, Array]:
        """The outputs for one row."""
        return self._ordinary[0].outputs

    @property
    def count(self) -> int:
        return len(self._ordinary)

    def stacked(self, rows: Sequence[int]) -> tuple[Tensors, Tensors]:
        """These probes' inputs and outputs, each along a new first axis. Rows wrap around."""
        chosen = np.array(rows) % self.count
        inputs, outputs = (take(_stack(side), chosen) for side in zip(*self._ordinary, strict=True))
        return inputs, outputs

    def batch(self, ports: Sequence[Port], rows: Sequence[int]) -> Tensors:
        """Inputs for a batch of these probes."""
        return _laid_out([self._ordinary[row % self.count] for row in rows], ports)

    def prove(self, batched: Session, ports: Sequence[Port], tolerance: float) -> float:
        """The largest difference, as a share of its output's size. Raises UnprovenError."""
        ordinary, largest = self._ordinary, 0.0
        for groups in ([ordinary[::-2]], [ordinary[:1]], [ordinary, self._zeros, self._extremes]):
            probes = [one for group in groups for one in group]
            try:
                outputs = batched.run(_laid_out(probes, ports), self._names)
            except Exception as error:
                raise UnprovenError(f"it fails at batch {len(probes)}: {brief(error)}") from None
            start = 0
            for group in filter(None, groups):
                # Extreme inputs magnify rounding, so they are compared only if all else was exact.
                if group is not self._extremes or not largest:
                    rows = slice(start, start := start + len(group))
                    largest = max(largest, _compare(outputs, len(probes), rows, group, tolerance))
        return largest


def _stack(rows: Sequence[Tensors]) -> Tensors:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _laid_out(probes: Sequence[_Probe], ports: Sequence[Port]) -> Tensors:
    inputs = _stack([one.inputs for one in probes])
    return {p.name: p.from_rows(inputs[p.name].reshape(len(probes), *p.row_shape)) for p in ports}


def _compare(
    outputs: Tensors, num_rows: int, rows: slice, probes: Sequence[_Probe], tolerance: float
) -> float:
    largest = 0.0
    for name, expected in _stack([one.outputs for one in probes]).items():
        if (got := outputs[name]).size != num_rows * expected[0].size:
            raise UnprovenError(
                f"at batch {num_rows}, {name!r} is {describe(got.dtype, got.shape)}"
            )
        if (share := difference(got.reshape(num_rows, -1)[rows], expected)) > tolerance:
            raise UnprovenError(
                f"at batch {num_rows}, {name!r} differs from single runs by {share:.2g} of its size"
            )
        largest = max(largest, share)
    return largest


def difference(got: Array, expected: Array) -> float:
    """The largest difference, as a share of the expected values' size. Integers must be equal."""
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


def _extreme(values: Array) -> Array:
    """Huge values. Some graphs mix rows only past a threshold, as by clipping a batch's norm."""
    if values.dtype.kind != "f":
        return values
    return np.asarray(values * min(_EXTREME, float(np.finfo(values.dtype).max) / 100), values.dtype)


def probe(port: Port, index: int, rng: np.random.Generator) -> Array:
    """Random values, of a kind and a scale that vary with the index."""
    if port.dtype.kind != "f":
        values = rng.integers(256 if port.dtype == np.uint8 else 2, size=port.shape)
    elif "mask" in port.name:
        values = rng.random(port.shape) < 0.8
    elif index % 3 == 0:
        values = rng.random(port.shape)  # Some inputs, such as images, are never negative.
    else:
        values = rng.normal(scale=_SCALES[index % len(_SCALES)], size=port.shape)
    values = np.asarray(values, port.dtype)
    if (port.dtype == bool or "mask" in port.name) and values.ndim and values.shape[-1] > 1:
        # A mask gets both a 0 and a 1, since masking every entry would make attention NaN.
        values[..., index % 2], values[..., 1 - index % 2] = 1, 0
    return values
