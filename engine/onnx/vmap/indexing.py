"""Rules for looking values up and putting them back. A row's indices reach only its own values."""

import math

import onnx_ir as ir

from .axes import own_axis
from .operands import Operand, Place, Writer, find_place, rules

_IN_FRONT = Place(0, is_new=True)


def _gather(writer: Writer, node: ir.Node, table: Operand, indices: Operand) -> list[Operand]:
    axis = own_axis(node, table, 0)
    if not indices.row_axis:
        place = find_place(table, avoiding=[axis])
        inputs = [writer.at(table, place), indices.value]
        values = writer.again(node, inputs, axis=place.shifted(axis))
        return writer.results(
            node, values, place.moved_by((len(indices.shape) - 1) * (place.axis > axis))
        )
    if not table.row_axis:
        place = find_place(indices)
        values = writer.again(node, [table.value, writer.at(indices, place)])
        return writer.results(node, values, place.moved_by(axis))
    before, after = math.prod(table.shape[:axis]), math.prod(table.shape[axis + 1 :])
    cube = writer.at(table.reshaped((before, table.shape[axis], after)), _IN_FRONT)
    column = writer.at(indices.reshaped((1, count := math.prod(indices.shape), 1)), _IN_FRONT)
    spread = writer.op("Expand", column, writer.constant([1, before, count, after]))
    picked = writer.op("GatherElements", cube, spread, axis=2)
    return [
        writer.placed(picked, (before, count, after), _IN_FRONT).reshaped(writer.shape_of(node))
    ]


def _elements(writer: Writer, node: ir.Node, table: Operand, *others: Operand) -> list[Operand]:
    axis = own_axis(node, table, 0)
    uneven = [i for i, size in enumerate(table.shape) if i == axis or size != others[0].shape[i]]
    place = find_place(table, avoiding=uneven)
    values = writer.again(
        node, [writer.at(x, place) for x in (table, *others)], axis=place.shifted(axis)
    )
    return writer.results(node, values, place)


def _gather_nd(writer: Writer, node: ir.Node, table: Operand, indices: Operand) -> list[Operand]:
    leading = node.attributes.get_int("batch_dims", 0)
    if not (table.row_axis or leading):
        place = find_place(indices, last=len(indices.shape) - 1)
        return writer.results(
            node, writer.again(node, [table.value, writer.at(indices, place)]), place
        )
    if not (indices.row_axis or leading):
        inside, outside = _past_the_indexed_axes(indices)
        return writer.results(
            node, writer.again(node, [writer.at(table, inside), indices.value]), outside
        )
    writer.require(node, writer.opset >= 12)
    inputs = [writer.at(x, _IN_FRONT) for x in (table, indices)]
    return writer.results(node, writer.again(node, inputs, batch_dims=leading + 1), _IN_FRONT)


def _scatter_nd(
    writer: Writer, node: ir.Node, table: Operand, indices: Operand, updates: Operand
) -> list[Operand]:
    """How torch exports `buffer[:, a:b] = x`."""
    inside, outside = _past_the_indexed_axes(indices)
    inputs = [
        writer.at(table, inside),
        *writer.shared(node, [indices]),
        writer.at(updates, outside),
    ]
    return writer.results(node, writer.again(node, inputs), inside)


def _past_the_indexed_axes(indices: Operand) -> tuple[Place, Place]:
    """Places for the batch just after the indexed axes: in the table, and in the result."""
    return Place(indices.shape[-1], is_new=True), Place(len(indices.shape) - 1, is_new=True)


def _one_hot(writer: Writer, node: ir.Node, indices: Operand, *settings: Operand) -> list[Operand]:
    axis = node.attributes.get_int("axis", -1) % (len(indices.shape) + 1)
    inputs = [writer.at(indices, _IN_FRONT), *writer.shared(node, settings)]
    return writer.results(node, writer.again(node, inputs, axis=axis + 1), _IN_FRONT)


RULES = rules(
    (_gather, "Gather"),
    (_elements, "GatherElements Scatter ScatterElements"),
    (_gather_nd, "GatherND"),
    (_scatter_nd, "ScatterND"),
    (_one_hot, "OneHot"),
)
