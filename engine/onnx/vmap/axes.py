"""Rules for the ops that rearrange a tensor, or that work along some of its axes."""

import math

import onnx_ir as ir

from .arithmetic import broadcast, transposed
from .operands import Operand, Place, Writer, find_place, rules

_Results = list[Operand]


def own_axis(node: ir.Node, x: Operand, default: int) -> int:
    return node.attributes.get_int("axis", default) % max(1, len(x.shape))


def _reshape(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    writer.shared(node, settings)
    return [x.reshaped(writer.shape_of(node))]


def _transpose(writer: Writer, node: ir.Node, x: Operand) -> _Results:
    return [transposed(writer, x, node.attributes.get_ints("perm") or range(len(x.shape))[::-1])]


def _expand(writer: Writer, node: ir.Node, x: Operand, target: Operand) -> _Results:
    """torch.distributions expands a mean to its deviation's shape, which changes nothing. Without
    that node, nothing needs the deviation.
    """
    writer.shared(node, [target])
    if math.prod(shape := writer.shape_of(node)) == math.prod(x.shape):
        return [x.reshaped(shape)]
    (value,), place = broadcast(writer, [x], shape)
    sizes = [1 if axis == place.axis else size for axis, size in enumerate(place.sizes(shape))]
    return writer.results(node, writer.again(node, [value, writer.constant(sizes)]), place)


def _along_axis(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    """An op with an attribute `axis`, whose results keep their rank."""
    flattens = node.op_type.endswith("max") and writer.opset < 13  # From its axis to the last.
    axis = own_axis(node, x, 1 if flattens else 0 if node.op_type == "Split" else -1)
    place = find_place(x, avoiding=[axis], last=axis if flattens else None)
    inputs = [writer.at(x, place), *writer.shared(node, settings)]
    return writer.results(node, writer.again(node, inputs, axis=place.shifted(axis)), place)


def _from_axis(writer: Writer, node: ir.Node, x: Operand, *weights: Operand | None) -> _Results:
    """A normalisation over the last axes."""
    axis, shared = own_axis(node, x, -1), writer.shared(node, weights)
    writer.require(node, all(len(w.shape) <= len(x.shape) - axis for w in weights if w))
    place = find_place(x, last=axis)
    values = writer.again(node, [writer.at(x, place), *shared], axis=axis - len(x.shape))
    return writer.results(node, values, place)


def _on_matrices(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    place = find_place(x, last=len(x.shape) - 2)
    values = writer.again(node, [writer.at(x, place), *writer.shared(node, settings)])
    return writer.results(node, values, place)


def _quantize(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    """With scales that are fixed. One that is taken from the data has no rule."""
    writer.require(node, not node.attributes.get_int("block_size"))
    by_channel = any(math.prod(setting.shape) > 1 for setting in settings if setting)
    axis = own_axis(node, x, 1)
    place = find_place(x, avoiding=[axis] * by_channel)
    inputs = [writer.at(x, place), *writer.shared(node, settings)]
    changed = {"axis": place.shifted(axis)} if by_channel else {}
    return writer.results(node, writer.again(node, inputs, **changed), place)


def _cumulative(writer: Writer, node: ir.Node, x: Operand, along: Operand) -> _Results:
    axis = writer.numbers(node, along)[0] % len(x.shape)
    place = find_place(x, avoiding=[axis])
    values = writer.again(node, [writer.at(x, place), writer.constant(place.shifted(axis))])
    return writer.results(node, values, place)


def _reduce(writer: Writer, node: ir.Node, x: Operand, over: Operand | None = None) -> _Results:
    """With no axes given, it reduces over all of a row's axes, and never over the batch."""
    given, is_arg = node.attributes, node.op_type.startswith("Arg")
    named = (
        [given.get_int("axis", 0)]
        if is_arg
        else given.get_ints("axes") or writer.numbers(node, over)
    )
    if not named and given.get_int("noop_with_empty_axes"):
        writer.require(node, node.op_type in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"))
        return [x]
    x = x.reshaped(x.shape or (1,))
    axes = sorted({axis % len(x.shape) for axis in named or range(len(x.shape))})
    place = find_place(x, avoiding=axes)
    value, shifted = writer.at(x, place), [*map(place.shifted, axes)]
    if is_arg:
        (result,) = writer.again(node, [value], axis=shifted[0])
    elif writer.opset >= (13 if node.op_type == "ReduceSum" else 18):
        (result,) = writer.again(node, [value, writer.constant(shifted)])
    else:
        (result,) = writer.again(node, [value], axes=shifted)
    if given.get_int("keepdims", 1):
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return [writer.placed(result, kept, place).reshaped(writer.shape_of(node))]
    return writer.results(node, [result], place.moved_by(-sum(a < place.axis for a in axes)))


def _concat(writer: Writer, node: ir.Node, *operands: Operand) -> _Results:
    leader = max(operands, key=lambda x: math.prod(x.shape) * bool(x.row_axis))
    if len(parts := [x for x in operands if math.prod(x.shape)]) == 1:
        return parts
    axis = own_axis(node, leader, 0)
    place = find_place(leader, avoiding=[axis])
    values = writer.again(node, [writer.at(x, place) for x in parts], axis=place.shifted(axis))
    return writer.results(node, values, place)


def _slice(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    if writer.opset < 10:
        count, named = len(node.attributes.get_ints("starts", ())), node.attributes.get_ints("axes")
    else:
        count, named = (
            len(writer.numbers(node, settings[0])),
            writer.numbers(node, (*settings, None)[2]),
        )
    axes = [axis % len(x.shape) for axis in named or range(count)]
    place = find_place(x, avoiding=axes)
    value, shifted = writer.at(x, place), [*map(place.shifted, axes)]
    if writer.opset < 10:
        return writer.results(node, writer.again(node, [value], axes=shifted), place)
    starts, ends, _, steps = writer.shared(node, (*settings, None, None)[:4])
    like_starts = writer.numbers_like(settings[0], shifted)
    return writer.results(
        node, writer.again(node, [value, starts, ends, like_starts, steps]), place
    )


def _pad(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    pads, fill, over = (*settings, None, None, None)[:3]
    amounts = node.attributes.get_ints("pads") or writer.numbers(node, pads)
    axes = [axis % len(x.shape) for axis in writer.numbers(node, over) or range(len(x.shape))]
    ends = {a: (amounts[i], amounts[len(axes) + i]) for i, a in enumerate(axes)}
    place = find_place(x, avoiding=[axis for axis in axes if any(ends[axis])])
    shifted = {place.shifted(axis): pair for axis, pair in ends.items()}
    rank = len(place.sizes(x.shape))
    amounts = [shifted.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)]
    if writer.opset < 11:
        return writer.results(node, writer.again(node, [writer.at(x, place)], pads=amounts), place)
    inputs = [writer.at(x, place), writer.constant(amounts), *writer.shared(node, [fill])]
    return writer.results(node, writer.again(node, inputs), place)


def _tile(writer: Writer, node: ir.Node, x: Operand, repeats: Operand) -> _Results:
    counts = tuple(writer.numbers(node, repeats))
    place = find_place(x, avoiding=[axis for axis, count in enumerate(counts) if count != 1])
    values = writer.again(node, [writer.at(x, place), writer.constant(place.sizes(counts))])
    return writer.results(node, values, place)


def _resize(writer: Writer, node: ir.Node, x: Operand, *settings: Operand | None) -> _Results:
    """Of images or signals, whose first axis it leaves alone."""
    shape, first, given = writer.shape_of(node), Place(0, is_new=False), node.attributes
    inputs = [writer.at(x, first), *writer.shared(node, settings)]
    axes = [axis % len(shape) for axis in given.get_ints("axes") or range(len(shape))]
    sizes = writer.numbers(node, settings[2]) if len(settings) > 2 else []
    # Before opset 11 there is no `roi` in front of the scales, and before 9 they are an attribute.
    factors = (*settings, None)[writer.opset >= 11]
    scales = given.get_floats("scales") or ([] if sizes else writer.numbers(node, factors))
    if 0 in axes:
        writer.require(
            node,
            axes[0] == 0
            and (sizes[0] == x.shape[0] if sizes else scales[0] == 1)
            and given.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
            and given.get_string("coordinate_transformation_mode") != "tf_crop_and_resize",
        )
        if sizes:
            inputs[3] = writer.with_rows(sizes)
    return writer.results(node, writer.again(node, inputs), first)


RULES = rules(
    (_reshape, "Dropout Flatten Identity Reshape Squeeze Unsqueeze"),
    (_transpose, "Transpose"),
    (_expand, "Expand"),
    (_along_axis, "Hardmax LogSoftmax LpNormalization Softmax Split TopK"),
    (_from_axis, "LayerNormalization RMSNormalization SimplifiedLayerNormalization"),
    (_on_matrices, "Det Trilu"),
    (_quantize, "DequantizeLinear QuantizeLinear"),
    (_cumulative, "CumSum"),
    (_reduce, "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean"),
    (_reduce, "ReduceMin ReduceProd ReduceSum ReduceSumSquare"),
    (_concat, "Concat"),
    (_slice, "Slice"),
    (_pad, "Pad"),
    (_tile, "Tile"),
    (_resize, "Resize Upsample"),
)
