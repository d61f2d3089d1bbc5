"""Takes a graph that was exported on a whole vector env's observations to one for a single row."""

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
from .weights import Weights

_TAKES_A_SHAPE = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
"""Which input of each op is one."""


def for_one_row(
    model: onnx.ModelProto,
    ports: Sequence[Port],
    state: Collection[str],
    weights: Weights,
    load: Callable[[onnx.ModelProto], Session],
) -> tuple[onnx.ModelProto, list[Port]] | None:
    """None unless the inputs all lead with one size, along which the graph treats entries apart.

    Each candidate is a guess. It counts only if it gives, one at a time, what the file gives for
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
    model: onnx.ModelProto, weights: Weights, ports: Sequence[Port], size: int
) -> Iterator[onnx.ModelProto]:
    """With only its inputs narrowed, and then with the constants that have the size in them too."""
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
    """The batch is the first size that equals it, or else part of the first that it divides."""
    places = np.flatnonzero(shape == size)
    if -1 in shape:  # That one may be the batch, and a later size equal it by chance.
        places = places[places < np.argmin(shape)]
    elif not len(places):
        places = np.flatnonzero((shape > 0) & (shape % size == 0))
    return np.where(np.isin(np.arange(len(shape)), places[:1]), shape // size, shape)


def _narrow_constant(values: Array, size: int) -> Array:
    """One that is the same for each row, such as zeros for a first state."""
    first = values.take([0], values.shape.index(size))
    return first if (values == first).all() else values
