"""Keeps a graph's weights out of it while it is rewritten, since each rewrite would copy them."""

import mmap
from collections.abc import Iterable, Mapping

import onnx
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ...core.specs import Array
from .graph import is_large, with_initializers


class ExternalWeights:
    def __init__(self, files: Mapping[str, mmap.mmap]) -> None:
        """`files` are those of the tensors that are external already."""
        self._mapped, self._taken = files, dict[str, bytes]()

    @property
    def files(self) -> dict[str, bytes | mmap.mmap]:
        """For a Session."""
        return {**self._mapped, **self._taken}

    def take_out(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """A copy whose large initializers are external, in `files`."""
        tensors = (
            self.add(t.name, t.data_type, t.dims, t.raw_data)
            if is_large(t) and t.HasField("raw_data")
            else t
            for t in model.graph.initializer
        )
        return with_initializers(model, tensors)

    def add(self, name: str, element: int, shape: Iterable[int], raw: bytes) -> onnx.TensorProto:
        """An external tensor with these bytes."""
        tensor = onnx.TensorProto(name=name, data_type=element, dims=shape)
        tensor.data_location, location = tensor.EXTERNAL, f"motorpool_weights_{len(self._taken)}"
        tensor.external_data.add(key="location", value=location)
        self._taken[location] = raw
        return tensor

    def put_back(self, model: onnx.ModelProto) -> None:
        """Writes whatever was taken out or added into the model itself."""
        for tensor in filter(uses_external_data, model.graph.initializer):
            if (raw := self._taken.get(ExternalDataInfo(tensor).location)) is not None:
                tensor.raw_data, tensor.data_location = raw, tensor.DEFAULT
                del tensor.external_data[:]

    def values(self, tensor: onnx.TensorProto) -> Array:
        """Of any tensor of the graph, whether it is external or not."""
        if uses_external_data(tensor):
            place = ExternalDataInfo(tensor)
            start = place.offset or 0
            raw = self.files[place.location][start : place.length and start + place.length]
            tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)
        return numpy_helper.to_array(tensor)
