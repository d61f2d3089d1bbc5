"""Makes a graph report the indices that are out of range.

The CPU's kernels raise for one. CUDA's give zeros and WebGPU's another entry, so an observation
that is no valid id would get an ordinary-looking action.
"""

from collections.abc import Set

import numpy as np
import onnx_ir as ir

from ...core.errors import PolicyError
from .editing import Editor, known_sizes

OVERRUN = "motorpool_index_overrun"
"""A float32 scalar, which is positive if any index was out of range."""

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_THE_FIRST_AXES = ("GatherND", "ScatterND")


def report_overruns(graph: ir.Graph, untrusted: Set[ir.Value]) -> bool:
    """Adds the output OVERRUN if any index is an untrusted value, and says whether it did."""
    editor, overrun = Editor(graph, "indices"), None
    for node in [*graph.all_nodes()]:
        if node.op_type in _ALONG_AN_AXIS + _ALONG_THE_FIRST_AXES and node.inputs[1] in untrusted:
            if node.graph is not graph:
                raise PolicyError(
                    f"its {node.op_type} {node.name!r} looks up a value of the observation inside "
                    "a loop or a branch, where a GPU wouldn't notice one out of range. "
                    "--device cpu serves it"
                )
            own = _overrun(editor, node)
            overrun = own if overrun is None else editor.op("Max", overrun, own)
    if overrun is not None:
        overrun.name = OVERRUN
        graph.outputs.append(overrun)
    return overrun is not None


def _overrun(editor: Editor, node: ir.Node) -> ir.Value:
    """An index from -size to size - 1 is valid, which is to say |index + 1/2| < size."""
    table, indices = node.inputs[:2]
    assert table is not None
    assert indices is not None
    if node.op_type in _ALONG_AN_AXIS:
        first, count = node.attributes.get_int("axis", 0), 1
    elif depth := known_sizes(indices, slice(-1, None)):
        first, count = node.attributes.get_int("batch_dims", 0), depth[0]
    else:
        raise PolicyError(
            f"the shape of the indices of its {node.op_type} {node.name!r} isn't known, so a GPU "
            "wouldn't notice one out of range. --device cpu serves it"
        )
    if known := known_sizes(table, slice(first, first + count or None)):
        sizes = editor.constant(known, np.float32)
    else:
        axes = editor.constant(range(first, first + count))
        sizes = _as_float(editor, editor.op("Gather", editor.op("Shape", table), axes))
    centred = editor.op("Add", _as_float(editor, indices), editor.constant(0.5, np.float32))
    return editor.op("ReduceMax", editor.op("Sub", editor.op("Abs", centred), sizes), keepdims=0)


def _as_float(editor: Editor, value: ir.Value) -> ir.Value:
    return editor.op("Cast", value, to=ir.DataType.FLOAT)
