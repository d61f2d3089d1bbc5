"""An ONNX file in memory, and the walks over it that the rewrites share."""

import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx.external_data_helper import uses_external_data

from ...adapters.bundle.foreign import explain_file
from ...adapters.bundle.stamps import Stamps
from ...core.errors import PolicyError
from ...core.specs import Array
from ..options import HEAVY_BYTES
from . import external

SMALL_TENSOR = 1024
"""Up to this many elements, a tensor may be a shape or a list of axes rather than weights."""

SHAPE_OPS = ("Shape", "Size")
"""These read no values."""

MAX_INLINE_BYTES = 2**29
"""Up to this size, external weights are read into the model, where rewrites can see them."""


@dataclass(frozen=True)
class Port:
    """An input of a graph, for one row."""

    name: str
    shape: tuple[int, ...]
    """As the graph takes it, so with 1 on the batch axis."""
    dtype: np.dtype[Any]
    batch_axis: int | None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def for_rows(self, count: int) -> tuple[int, ...]:
        return tuple(count if axis == self.batch_axis else n for axis, n in enumerate(self.shape))

    def from_rows(self, rows: Array) -> Array:
        """Lays [rows, *row_shape] out for the graph. Unless its batch is first, it is one row."""
        return rows if self.batch_axis == 0 else rows.reshape(self.shape)

    def batched(self) -> "Port":
        """The port in the batched graph, which has the batch axis first."""
        return Port(self.name, (1, *self.row_shape), self.dtype, 0)


@dataclass(frozen=True)
class Graph:
    """A loaded ONNX file. Once `weight_files` is ready, only `as_saved` reads the disk again."""

    path: Path
    model: onnx.ModelProto
    files: tuple[str, ...]
    """The model's file and its weights' files, relative to its folder."""
    num_bytes: int
    """Of those files."""
    copies: Mapping[str, Future[mmap.mmap]]
    is_joined: bool = False
    """It was made of several models, so no file holds it."""

    @classmethod
    def read(cls, path: Path, stamps: Stamps | None = None) -> "Graph":
        """Raises PolicyError. Each file is added to `stamps` before it is read."""
        stamps = stamps or Stamps()
        stamps.take(path)
        model = _parse(path)
        outside = list(filter(uses_external_data, _tensors(model.graph)))
        files = (path.name, *external.weight_files(outside, path))
        stamps.take(*(path.parent / name for name in files))
        num_bytes = sum((path.parent / name).stat().st_size for name in files)
        copies = {}
        if num_bytes > MAX_INLINE_BYTES:
            # ONNX Runtime takes only the outermost graph's initializers from a file in memory.
            large = filter(is_large, model.graph.initializer)
            copies = external.copy_privately(filter(uses_external_data, large), path)
        for tensor in outside:
            if copies.keys().isdisjoint(entry.value for entry in tensor.external_data):
                external.inline(tensor, path)
        return cls(path, model, files, num_bytes, copies)

    @property
    def weight_files(self) -> dict[str, mmap.mmap]:
        """What each location holds, for the tensors that are still external. Raises PolicyError."""
        return {location: copy.result() for location, copy in self.copies.items()}

    def as_saved(self) -> tuple[bytes | Path, Mapping[str, bytes | mmap.mmap]]:
        """A Session's model and weight files, for the reference that is run during the load.

        ONNX Runtime loads a file several times faster than a model that holds its weights.
        """
        if self.copies or self.is_joined:
            return self.model.SerializeToString(), self.weight_files
        return self.path, {name: (self.path.parent / name).read_bytes() for name in self.files[1:]}

    @property
    def is_heavy(self) -> bool:
        return self.num_bytes >= HEAVY_BYTES


def _parse(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("no outputs")
    except OSError as error:
        raise PolicyError(f"{path} can't be read: {error.strerror}") from None
    except Exception:
        unknown = (
            "of no format known here. Export the policy to ONNX, or name a function that loads it, "
            "as module:factory"
        )
        raise PolicyError(
            f"{path} isn't an ONNX model: it is {explain_file(path) or unknown}"
        ) from None
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in walk(graph.node):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    duplicate = onnx.ModelProto()
    duplicate.CopyFrom(model)
    return duplicate


def is_large(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) > SMALL_TENSOR


def with_initializers(
    model: onnx.ModelProto, tensors: Iterable[onnx.TensorProto]
) -> onnx.ModelProto:
    """A copy with these in place of its own, which aren't read."""
    graph = {field.name: value for field, value in model.graph.ListFields()}
    fields: dict[str, Any] = {field.name: value for field, value in model.ListFields()}
    fields["graph"] = graph | {"initializer": [*tensors]}
    return onnx.ModelProto(**fields)


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose large tensors have shapes but no values."""
    tensors = (
        onnx.TensorProto(name=t.name, data_type=t.data_type, dims=t.dims) if is_large(t) else t
        for t in model.graph.initializer
    )
    return with_initializers(model, tensors)


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def dims(value: onnx.ValueInfoProto) -> list[int | str]:
    """The declared shape, with a name, perhaps empty, for each size that is left open."""
    shape = value.type.tensor_type.shape
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in shape.dim]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Its initializers, and the tensors of its Constant nodes, by the names of their values."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    return tensors | {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from walk(attribute.g.node)


def sources(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """The names of these values and of all that they are computed from."""
    needed = set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(name for inner in walk([node]) for name in inner.input if name)
            needed.update(
                value.name for attribute in node.attribute for value in attribute.g.output
            )
    return needed


def with_outputs(model: onnx.ModelProto, outputs: Iterable[str]) -> onnx.ModelProto:
    """A copy that computes only these values. Their declared shapes, often wrong, are dropped."""
    model = copy(model)
    graph, names = model.graph, list(dict.fromkeys(outputs))
    needed = sources(graph, names)
    for index in reversed(range(len(graph.node))):
        if not needed.intersection(graph.node[index].output):
            del graph.node[index]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model
