"""Finds the input values that a graph bounds before it uses them, so that they may be infinite.

Every input is set to infinity and followed, in NumPy, through the ops that only move values or that
work on each alone. A value is unbounded if it is still huge when it meets another value, reaches
any other op, or leaves the graph.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ...adapters.observations.infinity import Bounded
from ...adapters.pipeline import Signature
from ...core.specs import Array
from .graph import Port, attributes, walk
from .weights import ExternalWeights

_HUGE = np.float64(1e18)
"""A limit above this is no bound. Exporters write float32's largest number to mean none."""
_CONSTANT, _MIXED = -1, -2


class _Traced(NamedTuple):
    values: Array
    origins: Array
    """For each element, the index of the one input element that it depends on. Otherwise _CONSTANT,
    or _MIXED if it depends on several.
    """


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    limits = np.finfo(x.dtype)
    return np.clip(x, limits.min if min is None else min, limits.max if max is None else max)


def _is_inf(x: Array, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isneginf(x) & bool(detect_negative) | np.isposinf(x) & bool(detect_positive)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[i], ends[i], None if steps is None else steps[i])
    return x[tuple(index)]


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    sizes = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs if split is None else split
    return np.split(x, np.cumsum(sizes)[:-1], axis)


# Each takes an op's inputs and attributes, under ONNX's names. Any other form raises TypeError.
_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Identity": lambda x: x,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(
        [size or x.shape[axis] for axis, size in enumerate(shape)]
    ),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
_BOUNDS: dict[str, Callable[..., Any]] = {
    "Atan": np.arctan,
    "Clip": _clip,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsInf": _is_inf,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Where": np.where,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = _BOUNDS | {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to, saturate=1: x.astype(helper.tensor_dtype_to_np_dtype(to)),
    "Div": lambda a, b: np.divide(a, b, dtype=a.dtype),  # It raises for whole numbers.
    "Equal": np.equal,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def find_bounded(
    graph: onnx.GraphProto, weights: ExternalWeights, ports: Sequence[Port]
) -> dict[str, Bounded]:
    """The bounded values of each input. An input that is left out has none."""
    ports = [port for port in ports if port.dtype.kind == "f"]
    if not _worth_tracing(graph, ports):
        return {}
    with np.errstate(all="ignore"):
        below, above = (_Trace(graph, weights, ports, end) for end in (-np.inf, np.inf))
    found: dict[str, Bounded] = {}
    for port in ports:
        own = above.spans[port.name]
        width = min(trace.widths[own].min(initial=port.dtype.itemsize) for trace in (below, above))
        found[port.name] = Bounded(below.bounded[own], above.bounded[own], np.dtype(f"f{width}"))
    return found


def in_float16(signature: Signature) -> Signature:
    """For a graph that is converted to half precision, and so casts its inputs before all else.

    Images are left out: they are far from its limit, and to check them would take milliseconds.
    """
    half = np.dtype(np.float16)
    narrowed = {
        name: replace(signature.bounded.get(name) or Bounded.nowhere(half), dtype=half)
        for name, spec in signature.inputs.items()
        if spec.dtype.kind == "f" and len(spec.shape) < 3
    }
    return replace(signature, bounded={**signature.bounded, **narrowed})


def _worth_tracing(graph: onnx.GraphProto, ports: Sequence[Port]) -> bool:
    """Most graphs go straight to a layer, and to trace an image that far would slow their load."""
    reached = {port.name for port in ports}
    for node in graph.node:
        if reached.intersection(node.input):
            if node.op_type in (*_BOUNDS, "Cast", "Gather", "Slice", "Split"):
                return True
            if node.op_type in _MOVES or node.op_type in _ELEMENTWISE:
                reached.update(node.output)
    return False


class _Trace:
    """What becomes of the inputs when they are infinite with one sign."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        weights: ExternalWeights,
        ports: Sequence[Port],
        infinity: float,
    ) -> None:
        self._weights = weights
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._traced: dict[str, _Traced] = {}
        self.spans: dict[str, slice] = {}
        """Where each input's values are in `bounded` and `widths`."""
        count = 0
        for port in ports:
            start, count = count, count + math.prod(port.shape)
            self.spans[port.name] = slice(start, count)
            origins = np.arange(start, count, dtype=np.int32).reshape(port.shape)
            self._traced[port.name] = _Traced(np.full(port.shape, infinity, port.dtype), origins)
        self.bounded = np.ones(count, bool)
        self.widths = np.full(count, 8, np.int8)
        """The size in bytes of the narrowest float that each is held in while it is huge."""
        for node in graph.node:
            self._visit(node)
        self._use([value.name for value in graph.output])

    def _visit(self, node: onnx.NodeProto) -> None:
        if node.domain in ("", "ai.onnx"):
            # An op that is unknown, or has an operand that is, can't be followed.
            with contextlib.suppress(LookupError, TypeError, ValueError):
                self._traced.update(zip(node.output, self._follow(node), strict=True))
                return
        for inner in walk([node]):
            self._use([*inner.input, *(v.name for a in inner.attribute for v in a.g.output)])

    def _follow(self, node: onnx.NodeProto) -> list[_Traced]:
        kind = node.op_type
        if kind == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto):
                return [_constant(self._weights.values(value))]
            return [_constant(np.asarray(value))]
        if kind == "Shape" and not node.attribute:
            return [_constant(np.array(self._get(node.input[0]).values.shape))]
        rule = _MOVES.get(kind) or _ELEMENTWISE[kind]
        operands = [self._get(name) if name else None for name in node.input]
        counted = {"num_outputs": len(node.output)} if kind == "Split" else {}
        rule = functools.partial(rule, **attributes(node) | counted)
        if kind in _ELEMENTWISE:
            return [self._compute(rule, operands, casts=kind == "Cast")]
        return _move(rule, operands, num_moved=len(operands) if kind == "Concat" else 1)

    def _compute(
        self, rule: Callable[..., Any], operands: Sequence[_Traced | None], *, casts: bool
    ) -> _Traced:
        values = np.asarray(rule(*(operand and operand.values for operand in operands)))
        given = [operand for operand in operands if operand is not None]
        origins = functools.reduce(_joined, [operand.origins for operand in given])
        origins = np.broadcast_to(origins, values.shape)
        # A huge value is unbounded if it meets a _MIXED or huge one, or is cast to an integer.
        huge = [_is_huge(operand.values) & (operand.origins >= 0) for operand in given]
        lost = (origins == _MIXED) | (sum(huge) > 1) | (casts and values.dtype.kind not in "fb")
        for operand, its_huge in zip(given, huge, strict=True):
            self._unbound(operand.origins, lost & its_huge)
        self._unbound(origins, np.isnan(values))
        if casts and values.dtype.kind == "f":
            cast = origins[huge[0]]
            self.widths[cast] = np.minimum(self.widths[cast], values.dtype.itemsize)
        return _Traced(values, origins)

    def _get(self, name: str) -> _Traced:
        return self._traced.get(name) or _constant(self._weights.values(self._stored[name]))

    def _use(self, names: Sequence[str]) -> None:
        for name in names:
            if (traced := self._traced.get(name)) is not None and traced.values.dtype.kind == "f":
                self._unbound(traced.origins, _is_huge(traced.values))

    def _unbound(self, origins: Array, where: Array) -> None:
        origins, where = np.broadcast_arrays(origins, where)
        self.bounded[origins[where & (origins >= 0)]] = False


def _move(
    rule: Callable[..., Any], operands: Sequence[_Traced | None], *, num_moved: int
) -> list[_Traced]:
    """The operands after the first `num_moved` say where values go, so they must be constant."""
    moved, settings = [*filter(None, operands[:num_moved])], operands[num_moved:]
    if any((setting.origins != _CONSTANT).any() for setting in filter(None, settings)):
        raise ValueError("where the values go depends on the inputs")
    fixed = [setting and setting.values.tolist() for setting in settings]
    values = rule(*(operand.values for operand in moved), *fixed)
    origins = rule(*(operand.origins for operand in moved), *fixed)
    if not isinstance(values, list):
        values, origins = [values], [origins]
    return [_Traced(np.asarray(v), np.asarray(o)) for v, o in zip(values, origins, strict=True)]


def _joined(a: Array, b: Array) -> Array:
    return np.where((a == b) | (b == _CONSTANT), a, np.where(a == _CONSTANT, b, _MIXED))


def _is_huge(values: Array) -> Array:
    return ~(np.abs(values, dtype=np.float64) < _HUGE)


def _constant(values: Array) -> _Traced:
    return _Traced(values, np.broadcast_to(np.int32(_CONSTANT), values.shape))
