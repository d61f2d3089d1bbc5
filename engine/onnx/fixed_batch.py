"""Converts a graph that was exported at a fixed batch of N into one for a single row."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...core.specs import Array
from .devices import CPU
from .graph import Port, copy, real_inputs, stored_tensors
from .proof import difference, probe
from .session import Session
from .weights import ExternalWeights

_TAKES_A_SHAPE = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
"""For each op, the index of the input that is a shape."""


def for_one_row(
    model: onnx.ModelProto,
    ports: Sequence[Port],
    state: Collection[str],
    weights: ExternalWeights,
    load: Callable[[onnx.ModelProto], Session],
) -> tuple[onnx.ModelProto, list[Port]] | None:
    """The graph for one row, and its ports. None unless all inputs have one leading size, and the
    graph treats its entries independently.

    Each candidate is a guess. It is accepted only if, row by row, it gives what the file gives for
    its whole batch.
    """
    sizes = {
        port.shape[0] if len(port.shape) > 1 else 1 for port in ports if port.name not in state
    }
    if len(sizes) > 1 or (size := sizes.pop()) == 1 or any(size not in p.shape for p in ports):
        return None
    narrow = [_narrowed(port, size, is_state=port.name in state) for port in ports]
    rng, outputs = np.random.default_rng(0), [value.name for value in model.graph.output]
    batch = {port.name: probe(port, 0, rng) for port in ports}
    whole = load(model).run(batch, outputs)
    if any(size not in values.shape for values in whole.values()):
        return None
    for candidate in _candidates(model, weights, narrow, size):
        try:
            session = load(candidate)
            rows = [
                session.run(
                    {p.name: batch[p.name].take([row], p.batch_axis) for p in narrow}, outputs
                )
                for row in range(size)
            ]
        except Exception:  # ONNX Runtime's errors have no common base.
            continue
        if all(_are_its_rows([row[name] for row in rows], whole[name]) for name in outputs):
            return candidate, narrow
    return None


def _narrowed(port: Port, size: int, *, is_state: bool) -> Port:
    # PyTorch's recurrent layers: [layers, batch, hidden].
    axis = (
        1 if is_state and len(port.shape) == 3 and port.shape[1] == size else port.shape.index(size)
    )
    return replace(port, shape=(*port.shape[:axis], 1, *port.shape[axis + 1 :]), batch_axis=axis)


def _are_its_rows(rows: list[Array], whole: Array) -> bool:
    grown = [
        axis for axis, (a, b) in enumerate(zip(rows[0].shape, whole.shape, strict=False)) if a != b
    ]
    return (
        len(grown) == 1
        and rows[0].size * len(rows) == whole.size
        and difference(np.concatenate(rows, grown[0]), whole) <= CPU.tolerance
    )


def _candidates(
    model: onnx.ModelProto, weights: ExternalWeights, ports: Sequence[Port], size: int
) -> Iterator[onnx.ModelProto]:
    """The model with its inputs narrowed to one row; then with its shapes and constants too."""
    model, shapes = copy(model), {port.name: port.shape for port in ports}
    for value in real_inputs(model.graph):
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(helper.make_tensor_type_proto(kind, shapes[value.name]))
    yield model

    graph = (model := copy(model)).graph
    targets = {
        n.input[_TAKES_A_SHAPE[n.op_type]] for n in graph.node if n.op_type in _TAKES_A_SHAPE
    }
    factors = {name for n in graph.node if n.op_type in ("Gemm", "MatMul") for name in n.input}
    for name, tensor in stored_tensors(graph).items():
        if name in targets or (size in tensor.dims[:-1] and name not in factors):
            narrow = (_narrow_shape if name in targets else _narrow_constant)(
                weights.values(tensor), size
            )
            tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    yield model


def _narrow_shape(shape: Array, size: int) -> Array:
    """Divides the batch out of a shape: the first size that equals `size`, or else the first
    multiple of it.
    """
    places = np.flatnonzero(shape == size)
    if -1 in shape:  # The -1 may be the batch, and a later size match by chance.
        places = places[places < np.argmin(shape)]
    elif not len(places):
        places = np.flatnonzero((shape > 0) & (shape % size == 0))
    return np.where(np.isin(np.arange(len(shape)), places[:1]), shape // size, shape)


def _narrow_constant(values: Array, size: int) -> Array:
    """Keeps one row of a constant whose rows are all equal, such as a zero initial state."""
    first = values.take([0], values.shape.index(size))
    return first if (values == first).all() else values
