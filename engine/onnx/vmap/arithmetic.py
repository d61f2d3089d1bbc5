"""Rules for elementwise ops, products, and the layers that have a batch axis of their own."""

import math
import string
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from .operands import Operand, Place, RowAxis, Shape, Writer, find_place, rules

_FIRST, _IN_FRONT = Place(0, is_new=False), Place(0, is_new=True)


def _unary(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> list[Operand]:
    (value,) = writer.again(node, [x.value, *writer.shared(node, settings)])
    return [replace(x, value=value)]


def _cast_like(writer: Writer, node: ir.Node, x: Operand, like: Operand) -> list[Operand]:
    return [replace(x, value=writer.again(node, [x.value, like.value])[0])]


def _broadcasting(writer: Writer, node: ir.Node, *operands: Operand) -> list[Operand]:
    values, place = broadcast(writer, operands, writer.shape_of(node))
    return writer.results(node, writer.again(node, values), place)


def _clip(writer: Writer, node: ir.Node, x: Operand, *bounds: Operand | None) -> list[Operand]:
    if not any(bound and bound.row_axis for bound in bounds):
        return _unary(writer, node, x, *bounds)
    for kind, bound in zip(("Max", "Min"), bounds, strict=False):
        x = _combine(writer, kind, x, bound.reshaped(())) if bound else x
    return [x]


def _combine(writer: Writer, kind: str, x: Operand, y: Operand) -> Operand:
    """An elementwise op whose result has the shape of x."""
    values, place = broadcast(writer, [x, y], x.shape)
    return writer.placed(writer.op(kind, *values), x.shape, place)


def broadcast(
    writer: Writer, operands: Sequence[Operand], shape: Shape, *, core: int = 0
) -> tuple[list[ir.Value], Place]:
    """Lines the operands up for a result of this shape. The last `core` axes are the op's own."""
    aligned = [x.reshaped((*[1] * (len(shape) - len(x.shape)), *x.shape)) for x in operands]
    leader = max(aligned, key=lambda x: math.prod(x.shape) * bool(x.row_axis))
    # The batch can share an axis only where batched operands have its full size, and the others
    # have size 1.
    uneven = [
        axis
        for axis, size in enumerate(shape)
        if any(x.shape[axis] != (size if x.row_axis else 1) for x in aligned)
    ]
    place = find_place(leader, avoiding=uneven, last=len(shape) - core)
    values: list[ir.Value] = []
    for x in aligned:
        if x.row_axis:
            values.append(writer.at(x, place))
        elif place.is_new and math.prod(x.shape[: place.axis]) != 1:
            values.append(writer.reshape(x.value, *place.sizes(x.shape)))
        else:
            values.append(x.value)
    return values, place


def _matmul(writer: Writer, node: ir.Node, a: Operand, b: Operand) -> list[Operand]:
    return [_product(writer, a, b, writer.shape_of(node))]


def _product(writer: Writer, a: Operand, b: Operand, shape: Shape) -> Operand:
    if not b.row_axis and len(b.shape) <= 2:
        place = find_place(a, last=len(a.shape) - 1)
        return writer.placed(writer.op("MatMul", writer.at(a, place), b.value), shape, place)
    if not a.row_axis and len(a.shape) == 2 and math.prod(b.shape) == a.shape[1]:
        # Weights times a column vector. Transposed, all the rows make one matrix product.
        weights = Operand(writer.op("Transpose", a.value), a.shape[::-1], None)
        return _product(writer, b.reshaped(a.shape[1:]), weights, a.shape[:1]).reshaped(shape)
    a = a if len(a.shape) > 1 else _as_matrix(writer, a, (1, *a.shape))
    b = b if len(b.shape) > 1 else _as_matrix(writer, b, (*b.shape, 1))
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    whole = (*stack, a.shape[-2], b.shape[-1])
    values, place = broadcast(writer, [a, b], whole, core=2)
    return writer.placed(writer.op("MatMul", *values), whole, place).reshaped(shape)


def _as_matrix(writer: Writer, x: Operand, shape: Shape) -> Operand:
    return (
        x.reshaped(shape) if x.row_axis else Operand(writer.reshape(x.value, *shape), shape, None)
    )


def _gemm(
    writer: Writer, node: ir.Node, a: Operand, b: Operand, c: Operand | None = None
) -> list[Operand]:
    shape, given = writer.shape_of(node), node.attributes
    plain_bias = not c or (not c.row_axis and math.prod(c.shape[:-1]) == 1)
    if a.row_axis and not b.row_axis and plain_bias and not given.get_int("transA"):
        # A matrix's rows are independent, so the batch may lie anywhere among them.
        outer = 1 if shape[0] % a.row_axis.outer else a.row_axis.outer
        matrix = writer.view(writer.moved(a, outer), a.shape, 0)
        (value,) = writer.again(
            node, [matrix, *writer.shared(node, [b, c][: len(node.inputs) - 1])]
        )
        return [Operand(value, shape, RowAxis(shape, 0, outer))]
    writer.require(node, given.get_float("alpha", 1.0) == given.get_float("beta", 1.0) == 1)
    a, b = (
        transposed(writer, x, [1, 0]) if given.get_int(key) else x
        for x, key in ((a, "transA"), (b, "transB"))
    )
    if a.row_axis or b.row_axis:
        product = _product(writer, a, b, shape)
    else:
        product = Operand(writer.op("MatMul", a.value, b.value), shape, None)
    return [_combine(writer, "Add", product, c) if c else product]


def transposed(writer: Writer, x: Operand, order: Sequence[int]) -> Operand:
    shape = tuple(x.shape[axis] for axis in order)
    if not x.row_axis:
        return Operand(writer.op("Transpose", x.value, perm=order), shape, None)
    if (long := [axis for axis in order if x.shape[axis] != 1]) == sorted(long):
        return x.reshaped(shape)  # Only axes of 1 move.
    place = find_place(x)
    if place.is_new:  # The batch is after the last axis, and stays there.
        order, after = [*order, place.axis], place
    else:
        after = Place([*order].index(place.axis), is_new=False)
    return writer.placed(writer.op("Transpose", writer.at(x, place), perm=order), shape, after)


def _by_weights(
    writer: Writer, node: ir.Node, x: Operand, *weights: Operand | None
) -> list[Operand]:
    """A product over the last axis, with quantised weights."""
    writer.require(
        node, node.op_type == "MatMulNBits" or all(len(w.shape) <= 2 for w in weights if w)
    )
    place = find_place(x, last=len(x.shape) - 1)
    values = writer.again(node, [writer.at(x, place), *writer.shared(node, weights)])
    return writer.results(node, values, place)


def _einsum(writer: Writer, node: ir.Node, *operands: Operand) -> list[Operand]:
    equation = (node.attributes.get_string("equation") or "").replace(" ", "")
    terms, arrow, result = equation.partition("->")
    spare = [letter for letter in string.ascii_lowercase if letter not in equation]
    writer.require(node, arrow and spare)
    labelled = (
        spare[0] * bool(x.row_axis) + t for x, t in zip(operands, terms.split(","), strict=True)
    )
    values = [writer.at(x, _IN_FRONT) if x.row_axis else x.value for x in operands]
    results = writer.again(node, values, equation=f"{','.join(labelled)}->{spare[0]}{result}")
    return writer.results(node, results, _IN_FRONT)


def _layer(writer: Writer, node: ir.Node, x: Operand, *weights: Operand | None) -> list[Operand]:
    """An op that treats the entries of its first axis apart. Further outputs have no rule: they are
    a pool's indices or a batch norm's statistics, which are both of the whole batch.
    """
    writer.require(node, not node.attributes.get_int("training_mode") and len(x.shape) > 1)
    values = writer.again(node, [writer.at(x, _FIRST), *writer.shared(node, weights)])
    return writer.results(node, values[:1], _FIRST)


def _grid_sample(writer: Writer, node: ir.Node, *operands: Operand) -> list[Operand]:
    return writer.results(
        node, writer.again(node, [writer.at(x, _FIRST) for x in operands]), _FIRST
    )


def _attention(writer: Writer, node: ir.Node, *operands: Operand | None) -> list[Operand]:
    queries, keys, values, mask, *past = (*operands, None)
    writer.require(node, not any(past))
    inputs = [writer.at(x, _FIRST) for x in (queries, keys, values) if x]
    if mask and queries:
        whole = mask.reshaped((*[1] * (4 - len(mask.shape)), *mask.shape))
        repeats = not mask.row_axis and whole.shape[0] == 1
        writer.require(node, repeats or whole.shape[0] == queries.shape[0])
        inputs.append(mask.value if repeats else writer.at(whole, _FIRST))
    return writer.results(node, writer.again(node, inputs), _FIRST)


def _recurrent(writer: Writer, node: ir.Node, *operands: Operand | None) -> list[Operand]:
    """Its inputs are x, three of weights, the lengths, two of state, and the peepholes."""
    writer.require(node, not node.attributes.get_int("layout"))
    second, inputs = Place(1, is_new=False), list[ir.Value | None]()
    for x, place in zip(
        operands, [second, None, None, None, _FIRST, second, second, None], strict=False
    ):
        inputs += [writer.at(x, place)] if x and place else writer.shared(node, [x])
    results = writer.results(node, values := writer.again(node, inputs), second)
    return [writer.placed(values[0], results[0].shape, Place(2, is_new=False)), *results[1:]]


RULES = rules(
    (_unary, "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp"),
    (_unary, "Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal"),
    (_unary, "Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh"),
    (_unary, "ThresholdedRelu com.microsoft.Gelu com.microsoft.QuickGelu"),
    (_cast_like, "CastLike"),
    (_broadcasting, "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater Less Max"),
    (_broadcasting, "GreaterOrEqual LessOrEqual Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"),
    (_clip, "Clip"),
    (_matmul, "MatMul"),
    (_gemm, "Gemm"),
    (_by_weights, "MatMulInteger QLinearMatMul com.microsoft.MatMulNBits"),
    (_einsum, "Einsum"),
    (_layer, "AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace LRN"),
    (_layer, "GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization LpPool MaxPool"),
    (_layer, "InstanceNormalization QLinearConv SpaceToDepth"),
    (_grid_sample, "GridSample"),
    (_attention, "Attention"),
    (_recurrent, "GRU LSTM RNN"),
)
