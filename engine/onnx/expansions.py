"""Ops written as other ops. Each rule takes a node, and writes what can stand in its place."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ...core.specs import Array
from .devices import CPU
from .editing import Editor, known_sizes
from .session import Session

_Outputs: TypeAlias = list[ir.Value] | None
Rule: TypeAlias = Callable[[Editor, ir.Node], _Outputs]
"""Returns the values that replace the node's outputs, or None to leave the node as it is."""

_MAX_BUFFERS = 8
"""The storage buffers that every WebGPU device allows one shader."""
_SHORT_TAU = 6.28125
"""The high bits of 2π, for range reduction: float32 multiplies this by an integer exactly."""


def group_norm(editor: Editor, node: ir.Node) -> _Outputs:
    """As a LayerNormalization, a Mul and an Add: three kernel launches."""
    x, scale, bias = node.inputs
    sizes, groups = known_sizes(x, slice(1, None)), node.attributes.get_int("num_groups", 1)
    if (
        not (x and x.dtype and scale and bias and sizes)
        or known_sizes(scale, slice(1)) != sizes[:1]
    ):
        return None
    size = math.prod(sizes) // groups
    normed = editor.op(
        "LayerNormalization",
        editor.reshape(x, 0, groups, size),
        editor.constant(np.ones(size), x.dtype.numpy()),
        epsilon=node.attributes.get_float("epsilon", 1e-5),
    )
    scale, bias = (editor.reshape(v, -1, *[1] * len(sizes[1:])) for v in (scale, bias))
    return [editor.op("Add", editor.op("Mul", editor.reshape(normed, 0, *sizes), scale), bias)]


def attention(editor: Editor, node: ir.Node) -> _Outputs:
    """For [batch, heads, positions, size] tensors with equally many heads, and an additive mask."""
    queries, keys, values, mask, *past = (*node.inputs, None)
    given = {name for name, value in _settings(node).items() if value}
    scale, size = node.attributes.get_float("scale"), known_sizes(queries, slice(3, 4))
    heads = [known_sizes(value, slice(1, 2)) for value in (queries, keys)]
    if (
        not (queries and keys and values and (scale or size))
        or given - {"scale"}
        or any(past)
        or any(output.name for output in node.outputs[1:])
        or (mask and not (mask.dtype and mask.dtype.is_floating_point()))
        or (all(heads) and heads[0] != heads[1])
    ):
        return None
    return [_attend(editor, queries, keys, values, mask, scale or math.prod(size or ()) ** -0.5)]


def multi_head_attention(editor: Editor, node: ir.Node) -> _Outputs:
    """For [batch, positions, heads * size] tensors, a stated scale and no mask."""
    heads, scale = node.attributes.get_int("num_heads", 1), node.attributes.get_float("scale")
    if not scale or len(node.attributes) > 2 or (len(node.inputs), len(node.outputs)) != (3, 1):
        return None
    swap = [0, 2, 1, 3]
    queries, keys, values = (
        editor.op("Transpose", editor.reshape(x, 0, 0, heads, -1), perm=swap)
        for x in node.inputs
        if x
    )
    attended = _attend(editor, queries, keys, values, None, scale)
    return [editor.reshape(editor.op("Transpose", attended, perm=swap), 0, 0, -1)]


def rms_norm(editor: Editor, node: ir.Node) -> _Outputs:
    """Of float32, over the last axis. ONNX Runtime fuses these ops into one kernel again."""
    x, scale = node.inputs
    if not x or x.dtype != ir.DataType.FLOAT or node.attributes.get_int("axis", -1) != -1:
        return None
    epsilon = editor.constant(node.attributes.get_float("epsilon", 1e-5), np.float32)
    squares = editor.op("Pow", x, editor.constant(2, np.float32))
    mean = editor.op("ReduceMean", squares, editor.constant([-1]))
    normed = editor.op("Div", x, editor.op("Sqrt", editor.op("Add", mean, epsilon)))
    return [editor.op("Mul", normed, scale)]


def gather_rows(editor: Editor, node: ir.Node) -> _Outputs:
    """How torch exports `table[indices]`: a GatherND along one axis, which is a Gather."""
    table, indices = node.inputs
    sizes = known_sizes(indices, slice(None)) or []
    if not (table and indices) or sizes[-1:] != [1] or node.attributes.get_int("batch_dims", 0):
        return None
    return [editor.op("Gather", table, editor.reshape(indices, *sizes[:-1]))]


def split_as_slices(editor: Editor, node: ir.Node) -> _Outputs:
    """For a Split with more outputs than a WebGPU shader can have buffers."""
    x, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    sizes = [known_sizes(part, slice(axis, axis + 1 or None)) or [] for part in node.outputs]
    if len(sizes) < _MAX_BUFFERS or not (x and all(sizes)):
        return None
    edges = itertools.pairwise(np.cumsum([[0], *sizes]))
    return [editor.op("Slice", x, *(editor.constant([n]) for n in (*span, axis))) for span in edges]


def resize_by_matrices(editor: Editor, node: ir.Node) -> _Outputs:
    """For an antialiased Resize of images. That is linear along each axis, so it is two products,
    and each matrix is what the CPU's kernel makes of the identity.
    """
    x, settings = node.inputs[0], _settings(node)
    before, after = (known_sizes(value, slice(1, None)) or [] for value in (x, node.outputs[0]))
    if not (x and x.dtype and settings.get("antialias")) or not len(before) == len(after) == 3:
        return None
    settings.pop("axes", None)

    def matrix(old: int, new: int) -> Array:
        graph = ir.Graph([ir.val("x", ir.DataType.FLOAT)], [], nodes=[], opset_imports={"": 21})
        own = Editor(graph, "identity")
        sizes = own.constant([1, 1, new, old])
        graph.outputs.append(
            own.op("Resize", *graph.inputs, None, None, sizes, output="y", **settings)
        )
        alone = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        return Session(alone, CPU).run({"x": np.eye(old, dtype="f4")[None, None]}, ["y"])["y"][0, 0]

    rows, columns = map(matrix, before[1:], after[1:])
    narrower = editor.op("MatMul", x, editor.constant(columns.T, x.dtype.numpy()))
    return [editor.op("MatMul", editor.constant(rows, x.dtype.numpy()), narrower)]


def conv_by_fours(editor: Editor, node: ir.Node) -> _Outputs:
    """Pads 6, 9, 15 or so input channels with zeros, to a multiple of 4."""
    x, kernel, *bias = node.inputs
    channels, *sides = known_sizes(kernel, slice(1, None)) or [0]
    if channels == 3 or channels % 3 or not channels % 4 or node.attributes.get_int("group", 1) > 1:
        return None
    none = [0] * len(sides)
    pads = editor.constant([0, 0, *none, 0, -channels % 4, *none])
    padded = (editor.op("Pad", value, pads) for value in (x, kernel))
    return [editor.op("Conv", *padded, *bias, **_settings(node))]


def conv_transpose_as_conv(editor: Editor, node: ir.Node) -> _Outputs:
    """Along one axis: zeros go between the input's values, and the kernel runs backwards."""
    (x, kernel, *bias), given = node.inputs, _settings(node)
    sizes, taps = known_sizes(x, slice(1, None)) or [], known_sizes(kernel, slice(2, None))
    plain = {"auto_pad": "NOTSET", "group": 1, "dilations": (1,), "output_shape": None}
    if not (x and taps and len(sizes) == 2) or any(given.get(k, v) != v for k, v in plain.items()):
        return None
    (stride,), (extra,) = given.get("strides", [1]), given.get("output_padding", [0])
    before, after = (taps[0] - 1 - pad for pad in given.get("pads", [0, 0]))
    after += extra - (stride - 1)  # The last value's zeros are padding already.
    if min(before, after) < 0:
        return None
    gaps = editor.constant([*[0] * 7, stride - 1])
    spread = editor.op("Pad", editor.reshape(x, 0, *sizes, 1), gaps)
    swapped = editor.op("Transpose", kernel, perm=[1, 0, 2])
    backwards = editor.op("Gather", swapped, editor.constant(range(taps[0])[::-1]), axis=2)
    spread = editor.reshape(spread, 0, sizes[0], sizes[1] * stride)
    return [editor.op("Conv", spread, backwards, *bias, pads=[before, after])]


def wave_by_polynomial(editor: Editor, node: ir.Node) -> _Outputs:
    """Sin or Cos of float32, to about 1e-6."""
    (x,), is_sine = node.inputs, node.op_type == "Sin"
    if x is None or x.dtype != ir.DataType.FLOAT:
        return None

    def with_number(kind: str, value: ir.Value, number: float) -> ir.Value:
        return editor.op(kind, value, editor.constant(number, np.float32))

    turns = editor.op("Floor", with_number("Add", with_number("Mul", x, 1 / math.tau), 0.5))
    for part in (_SHORT_TAU, math.tau - _SHORT_TAU):
        x = editor.op("Sub", x, with_number("Mul", turns, part))
    angles = np.linspace(1e-3, 1.01 * np.pi, 256)
    wave = np.sin(angles) / angles if is_sine else np.cos(angles)
    first, *middle, last = np.polyfit(angles**2, wave, 6)
    square = editor.op("Mul", x, x)
    y = with_number("Mul", square, first)
    for coefficient in middle:
        y = editor.op("Mul", with_number("Add", y, coefficient), square)
    y = with_number("Add", y, last)
    return [editor.op("Mul", y, x) if is_sine else y]


def _attend(
    editor: Editor,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    mask: ir.Value | None,
    scale: float,
) -> ir.Value:
    scaled = editor.op("Mul", queries, editor.op("CastLike", editor.constant(scale, "f4"), queries))
    scores = editor.op("MatMul", scaled, editor.op("Transpose", keys, perm=[0, 1, 3, 2]))
    if mask is not None:
        scores = editor.op("Add", scores, mask)
    return editor.op("MatMul", editor.op("Softmax", scores, axis=-1), values)


def _settings(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}
