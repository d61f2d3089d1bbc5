"""An ONNX file in memory, and the walks over it that the rewrites share."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import external_data_helper as external

from ...core.errors import PolicyError
from ...core.specs import Array
from ..loading import HEAVY_BYTES

SMALL_TENSOR = 1024
"""Up to this many elements, a tensor may be a shape or a list of axes rather than weights."""

MAX_INLINE_BYTES = 2**29
"""Up to this size, external weights are read into memory. ONNX Runtime maps larger ones from disk,
where overwriting the file would change a model that is running."""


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
        """As a graph takes it once it is batched."""
        return Port(self.name, (1, *self.row_shape), self.dtype, 0)


@dataclass(frozen=True)
class Graph:
    path: Path
    model: onnx.ModelProto
    files: tuple[str, ...]
    """The model's file and its weights' files, relative to its folder."""

    @classmethod
    def read(cls, path: Path) -> "Graph":
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
            if not model.graph.output:
                raise ValueError("it has no outputs")
        except OSError as error:
            raise PolicyError(f"{path} can't be read: {error.strerror}") from None
        except Exception as error:
            with path.open("rb") as file:
                pointer = file.read(23) == b"version https://git-lfs"
            why = "it is a Git LFS pointer; run `git lfs pull`" if pointer else error
            if path.suffix in (".py", ".pt", ".pth", ".ckpt"):
                why = "export it, or name a function that loads it, as module:factory"
            raise PolicyError(f"{path} isn't an ONNX model: {why}") from None
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)

        outside = list(filter(external.uses_external_data, _tensors(model.graph)))
        weights = dict.fromkeys(external.ExternalDataInfo(tensor).location for tensor in outside)
        for name in weights:
            if not (file := path.parent / name).is_file():
                raise PolicyError(f"{path} keeps its weights in {name!r}, which isn't beside it")
            if file.is_symlink() or file.stat().st_nlink > 1:
                raise PolicyError(f"{file} is a link, which ONNX reads no weights through. Copy it")
        graph = cls(path, model, (path.name, *weights))
        fits = graph.num_bytes <= MAX_INLINE_BYTES
        for tensor in outside:
            if fits or math.prod(tensor.dims) <= SMALL_TENSOR:
                _inline(tensor, path)
        return graph

    @property
    def num_bytes(self) -> int:
        return sum((self.path.parent / name).stat().st_size for name in self.files)

    @property
    def is_heavy(self) -> bool:
        return self.num_bytes >= HEAVY_BYTES


def _inline(tensor: onnx.TensorProto, path: Path) -> None:
    try:
        external.load_external_data_for_tensor(tensor, str(path.parent))
    except Exception as error:
        raise PolicyError(f"{path}: its external weights can't be read: {error}") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in walk(graph.node):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)


def copy(model: onnx.ModelProto) -> onnx.ModelProto:
    duplicate = onnx.ModelProto()
    duplicate.CopyFrom(model)
    return duplicate


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that is quick to copy again: its large tensors have shapes but no values."""
    model = copy(model)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > SMALL_TENSOR:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    return copy(model)  # Protobuf frees what was cleared only with the message that held it.


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def dims(value: onnx.ValueInfoProto) -> list[int | str]:
    """The declared shape, with a name, perhaps empty, for each size that is left open."""
    shape = value.type.tensor_type.shape
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in shape.dim]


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
