"""Works out each input's shape for one row, and which of its axes is the batch."""

import re
from collections.abc import Collection

import numpy as np
import onnx

from ...adapters.bundle.manifest import Manifest
from ...core.errors import PolicyError
from .graph import Port, dims, real_inputs

_BATCH_NAME = re.compile(r".*(batch|envs).*|[bn]", re.IGNORECASE)


def find_ports(graph: onnx.GraphProto, state: Collection[str], manifest: Manifest) -> list[Port]:
    inputs = real_inputs(graph)
    # An input of shape [1] has a batch axis only if every other input has one too.
    all_lead = all(_leads_with_batch(dims(value)) for value in inputs if value.name not in state)
    ports: list[Port] = []
    for value in inputs:
        shape = dims(value)
        if value.name in state:
            axis = _state_axis(shape)
        else:
            axis = 0 if _leads_with_batch(shape) and (all_lead or shape != [1]) else None
        axis = next((i for i, size in enumerate(shape) if _BATCH_NAME.fullmatch(str(size))), axis)
        ports.append(Port(value.name, _concrete(value, axis, manifest), _dtype(value), axis))
    return ports


def _leads_with_batch(shape: list[int | str]) -> bool:
    return bool(shape) and (shape[0] == 1 or isinstance(shape[0], str))


def _state_axis(shape: list[int | str]) -> int | None:
    for axis, size in enumerate(shape):
        if isinstance(size, str):
            return axis
    if len(shape) == 3 and shape[1] == 1:
        return 1  # PyTorch's recurrent layers: [layers, batch, hidden].
    return shape.index(1) if 1 in shape else None


def _concrete(value: onnx.ValueInfoProto, axis: int | None, manifest: Manifest) -> tuple[int, ...]:
    row = [size for i, size in enumerate(dims(value)) if i != axis]
    declared = manifest.inputs[value.name].shape if value.name in manifest.inputs else None
    sizes = [size for size in row if isinstance(size, int)]
    if declared and not (axis is None and len(sizes) == len(row) == len(declared) + 1):
        sizes = declared  # An extra axis would be that of a file fixed at a batch of N.
    if len(sizes) != len(row) or any(
        isinstance(known, int) and known != size for known, size in zip(row, sizes, strict=True)
    ):
        raise PolicyError(
            f"one row of the input {value.name!r} is {row}. Put its sizes in policy.toml, as "
            f'numbers:\n[inputs."{value.name}"]\nshape = {row}'
        )
    return tuple(sizes) if axis is None else (*sizes[:axis], 1, *sizes[axis:])


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[np.generic]:
    element = value.type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element) if element else np.dtype(object)
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise PolicyError(
            f"the input {value.name!r} must be a tensor of one of NumPy's number types"
        )
    return dtype
