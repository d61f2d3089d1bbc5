"""Where a tensor carries the batch, and the reshapes and transposes that move it.

In memory a batched tensor is always [outer, rows, inner], where outer times inner is a row's size.
No reshape changes that, so the graph's own reshapes are dropped, and each rule asks for the shape
that its op needs. Where the graph had an axis of 1 for the batch, that is the shape it has already.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx_ir as ir

from ..editing import Editor, is_used
from .tracing import Trace

Shape: TypeAlias = tuple[int, ...]

_WITH_EXTRAS = ("Dropout", "LayerNormalization", "MaxPool")
"""Ops with optional outputs, which cost time or a slower kernel even if nothing reads them."""


class NoRuleError(Exception):
    def __init__(self, node: ir.Node) -> None:
        name = node.name or node.outputs[0].name
        super().__init__(f"there is no rule for batching its {node.op_type} {name!r}")


@dataclass(frozen=True)
class RowAxis:
    """Where the rows lie in a batched tensor."""

    sizes: Shape
    """The tensor's shape in the new graph, at one row."""
    axis: int
    """Which of those sizes grows with the rows."""
    outer: int
    """The product of a row's sizes that come before the rows in memory."""


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    shape: Shape
    """As the original graph has it."""
    row_axis: RowAxis | None
    """None for a value that is the same for every row."""

    def reshaped(self, shape: Iterable[int]) -> "Operand":
        """A lazy reshape: no node is added until an op needs the value."""
        return replace(self, shape=tuple(shape))


@dataclass(frozen=True)
class Place:
    """Where an op is given the batch: as the outer part of one of its axes, or on a new one."""

    axis: int
    is_new: bool

    def sizes(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], *[1] * self.is_new, *shape[self.axis :])

    def shifted(self, axis: int) -> int:
        """The index that one of the op's own axes has once the batch is in this place."""
        return axis + (self.is_new and axis >= self.axis)

    def moved_by(self, count: int) -> "Place":
        return replace(self, axis=self.axis + count)


Rule: TypeAlias = Callable[..., Sequence[Operand]]
"""From a Writer, a node and an Operand or None for each input. It gives an Operand for each output,
and raises NoRuleError for a form of the op that it doesn't cover."""


def rules(*table: tuple[Rule, str]) -> dict[tuple[str, str], Rule]:
    """By domain and op. Each rule comes with its ops' names, of which some begin with a domain."""
    named = ((name.rpartition("."), rule) for rule, names in table for name in names.split())
    return {(domain, op): rule for (domain, _, op), rule in named}


def find_place(x: Operand, *, avoiding: Collection[int] = (), last: int | None = None) -> Place:
    """The place for the batch that needs the fewest transposes. It is on none of the axes in
    `avoiding`, and comes before the axis `last`.
    """
    row_axis, last = x.row_axis or RowAxis((), 0, 1), len(x.shape) if last is None else last
    free = [axis for axis in range(last + 1) if math.prod(x.shape[:axis]) == row_axis.outer] or [0]
    own = [axis for axis in free if axis < last and axis not in avoiding]
    if own:
        return Place(row_axis.axis if row_axis.axis in own else own[0], is_new=False)
    return Place(free[0], is_new=True)


class Writer(Editor):
    def __init__(self, model: ir.Model, traced: Trace) -> None:
        super().__init__(model.graph, "vmap")
        self.opset, self._traced = model.opset_imports.get("", 1), traced

    def settle(self, node: ir.Node) -> None:
        """Replaces a Shape or a Size with its answer for one row."""
        numbers = self._traced.numbers[node.outputs[0]]
        new = self.op("Identity", self.constant(numbers))
        self.graph.insert_before(node, self.graph[-1])  # Its readers may be kept as they are.
        self.replace(node, [new])
        self._traced.shapes[new], self._traced.numbers[new] = numbers.shape, numbers

    def shape_of(self, node: ir.Node, output: int = 0) -> Shape:
        return self._traced.shapes.get(node.outputs[output], ())

    def numbers(self, node: ir.Node, x: Operand | None) -> list[Any]:
        """The axes or sizes in an input of the node, which is empty if it isn't given."""
        self.require(node, not (x and x.row_axis))
        return [] if x is None else self._traced.numbers[x.value].ravel().tolist()

    def numbers_like(self, x: Operand | None, numbers: list[int]) -> ir.Value:
        """A constant with these numbers, in the dtype of `x`."""
        assert x is not None
        return self.constant(numbers, self._traced.numbers[x.value].dtype)

    def shared(self, node: ir.Node, operands: Sequence[Operand | None]) -> list[ir.Value | None]:
        """Inputs, such as weights, that the rule needs to be the same for every row."""
        self.require(node, not any(x and x.row_axis for x in operands))
        return [x and x.value for x in operands]

    def require(self, node: ir.Node, condition: object) -> None:
        if not condition:
            raise NoRuleError(node)

    def again(
        self, node: ir.Node, inputs: Iterable[ir.Value | None], **changed: Any
    ) -> list[ir.Value]:
        """Adds a copy of the node, with other inputs. An attribute changed to None is removed."""
        attributes = {k: v for k, v in {**node.attributes, **changed}.items() if v is not None}
        bare = node.op_type in _WITH_EXTRAS and not any(map(is_used, node.outputs[1:]))
        kept = node.outputs[:1] if bare else node.outputs
        outputs = [ir.Value(name=self._name() if old.name else "") for old in kept]
        ir.node(
            node.op_type,
            [*inputs],
            attributes,
            domain=node.domain,
            outputs=outputs,
            graph=self.graph,
            name=node.name or None,
        )
        return outputs

    def placed(self, value: ir.Value, shape: Shape, place: Place) -> Operand:
        """The operand for an op's result, which has the batch in `place`."""
        return Operand(
            value, shape, RowAxis(place.sizes(shape), place.axis, math.prod(shape[: place.axis]))
        )

    def results(self, node: ir.Node, values: Iterable[ir.Value], place: Place) -> list[Operand]:
        return [self.placed(v, self.shape_of(node, i), place) for i, v in enumerate(values)]

    def at(self, x: Operand, place: Place) -> ir.Value:
        """The value with the batch in that place. A shared one is repeated for each row."""
        moved = self.moved(x, math.prod(x.shape[: place.axis]))
        return self.view(moved, place.sizes(x.shape), place.axis)

    def rows_first(self, x: Operand) -> ir.Value:
        return self.moved(x, 1).value

    def view(self, x: Operand, sizes: Shape, axis: int) -> ir.Value:
        """A batched value in another shape, with its memory in the same order."""
        if x.row_axis and (x.row_axis.sizes, x.row_axis.axis) == (sizes, axis):
            return x.value
        return self.reshape(x.value, *sizes[:axis], -1, *sizes[axis + 1 :])

    def moved(self, x: Operand, outer: int) -> Operand:
        """The operand, transposed if need be so that it lies in memory as [outer, rows, inner]."""
        size = math.prod(x.shape)
        if x.row_axis is None:
            repeated = self.op("Expand", self.reshape(x.value, 1, size), self.with_rows((1, size)))
            x = Operand(repeated, x.shape, RowAxis((1, size), 0, 1))
        assert x.row_axis is not None
        if (before := x.row_axis.outer) == outer:
            return x
        low, high = sorted((before, outer))
        if high % low:
            return self.moved(self.moved(x, 1), outer)
        # The batch trades places with the values that lie between where it is and where it goes.
        old, new = (low, 1, high // low, size // high), (low, high // low, 1, size // high)
        axes = 1, 2
        if before > outer:
            old, new, axes = new, old, (2, 1)
        swapped = self.op("Transpose", self.view(x, old, axes[0]), perm=[0, 2, 1, 3])
        return Operand(swapped, x.shape, RowAxis(new, axes[1], outer))

    def with_rows(self, sizes: Sequence[int]) -> ir.Value:
        """A shape, known only at run time: these sizes, with the first multiplied by the rows."""
        # WebGPU can't take the shape of an integer tensor without moving it to the host.
        counted = min(self.graph.inputs, key=lambda value: value.dtype != ir.DataType.FLOAT)
        rows = self.op("Gather", self.op("Shape", counted), self.constant([0]))
        if sizes[0] != 1:
            rows = self.op("Mul", rows, self.constant(sizes[:1]))
        return self.op("Concat", rows, self.constant(sizes[1:]), axis=0)
