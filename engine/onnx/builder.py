"""Writes an ONNX graph node by node, for the models that are built from a checkpoint's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from ...core.specs import Array
from . import placement
from .devices import Device
from .session import Session

Precision: TypeAlias = Literal["float32", "float16", "int8"]

_INT8_BLOCK = 32


class GraphBuilder:
    """A value is its name. Shapes are left open, for ONNX Runtime to find at each run."""

    def __init__(self, precision: Precision) -> None:
        self._int8 = precision == "int8"
        self.dtype = np.dtype(np.float16 if precision == "float16" else np.float32)
        self.nodes: list[onnx.NodeProto] = []
        self._weights: dict[str, Array] = {}

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def linear(self, x: str, matrix: Array) -> str:
        """By a matrix of [outputs, inputs]."""
        outputs, inputs = matrix.shape
        if not self._int8 or inputs % _INT8_BLOCK:
            return self.op("MatMul", x, self.weight(matrix.T))
        return self.op(
            "MatMulNBits",
            *(x, *(self.weight(part, part.dtype) for part in _quantized(matrix))),
            domain="com.microsoft",
            K=inputs,
            N=outputs,
            bits=8,
            block_size=_INT8_BLOCK,
            accuracy_level=4,
        )

    def add_and_norm(self, kind: str, *inputs: str, epsilon: float) -> tuple[str, str]:
        """For a Skip...Normalization op: the sum of the first two inputs, and that normalised."""
        total = f"sum{len(self.nodes)}"
        normed = self.op(kind, *inputs, domain="com.microsoft", epsilon=epsilon)
        self.nodes[-1].output.extend(["", "", total])
        return total, normed

    def reshape(self, x: str, *shape: int) -> str:
        sizes = self.op("Constant", value=numpy_helper.from_array(np.array(shape, np.int64)))
        return self.op("Reshape", x, sizes)

    def cast(self, x: str, dtype: DTypeLike, *, output: str | None = None) -> str:
        return self.op("Cast", x, output=output, to=_onnx_type(dtype))

    def weight(self, values: Array, dtype: DTypeLike | None = None) -> str:
        """By default in the graph's type."""
        name = f"w{len(self._weights)}"
        self._weights[name] = np.ascontiguousarray(values).astype(dtype or self.dtype, copy=False)
        return name

    def session(
        self, inputs: Mapping[str, DTypeLike], outputs: Sequence[str], device: Device, threads: int
    ) -> Session:
        graph = helper.make_graph(
            self.nodes,
            "built",
            [helper.make_tensor_value_info(n, _onnx_type(t), None) for n, t in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
        )
        # The model only names its weights, since protobuf stops at 2 GB.
        for name, values in self._weights.items():
            kind = _onnx_type(values.dtype)
            tensor = graph.initializer.add(name=name, data_type=kind, dims=values.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="in memory")
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, ir_version=11, opset_imports=opsets)
        return placement.load(model, device, threads=threads, weights=self._weights)


def _quantized(matrix: Array) -> tuple[Array, Array]:
    """Symmetric 8-bit blocks about 128, and the scale of each."""
    blocks = matrix.astype(np.float32).reshape(len(matrix), -1, _INT8_BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=-1), np.finfo(np.float32).tiny) / 127
    return (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8), scales


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
