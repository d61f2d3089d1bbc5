"""A graph on a GPU: lowered to its kernels, and guarded where those differ from the CPU's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ...core.errors import InvalidInputError
from ...core.specs import Array
from ..device_lock import DEVICE_LOCK
from . import webgpu
from .devices import CPU, Device
from .editing import computed_from, shape_arithmetic
from .indices import OVERRUN, report_overruns
from .lowering import lowered
from .session import Session

_INT32 = np.iinfo(np.int32)


class DeviceSession(Session):
    def __init__(
        self,
        model: onnx.ModelProto,
        device: Device,
        *,
        untrusted: Collection[str] = (),
        extend: Callable[[ir.Model], None] = lambda model: None,
        **options: Any,
    ) -> None:
        """`untrusted` names the inputs whose values a client decides. `extend` adds to the graph
        once it is lowered. The other options are Session's.
        """
        edited = ir.from_proto(model) if device is CPU else lowered(model, device)
        graph = edited.graph
        sent = [value for value in graph.inputs if value.name in untrusted]
        guarded = device is not CPU and report_overruns(graph, computed_from(graph, sent))
        self.overrun_outputs = [OVERRUN] * guarded
        """The outputs that `check_outputs` needs."""
        self._narrowed = [
            str(value.name)
            for value in sent
            if device.name == webgpu.NAME and value.dtype == ir.DataType.INT64
        ]
        extend(edited)
        graph.sort()
        NameFixPass()(edited)  # ONNX Runtime reports where a node runs by its name alone.
        if device.name == webgpu.NAME:
            device = webgpu.keeping_on_cpu(device, (str(n.name) for n in shape_arithmetic(graph)))
        with DEVICE_LOCK.shared():
            super().__init__(ir.to_proto(edited).SerializeToString(), device, **options)
            DEVICE_LOCK.track(self.native._sess)  # pyright: ignore[reportPrivateUsage]
        if device is not CPU:
            self.cpu_nodes = self._find_cpu_nodes(graph)

    def run(
        self,
        inputs: Mapping[str, Any],
        to_host: Sequence[str],
        on_device: Mapping[str, Any] | None = None,
        *,
        wait: bool = True,
    ) -> dict[str, Any]:
        self.check_inputs(inputs)
        with DEVICE_LOCK.shared():
            outputs = super().run(inputs, [*to_host, *self.overrun_outputs], on_device, wait=wait)
        return self.check_outputs(outputs)

    def in_place(
        self, updated: Mapping[str, tuple[str, Any]], result: str
    ) -> Callable[[Mapping[str, Any]], Any]:
        return DEVICE_LOCK.shared()(super().in_place(updated, result))

    def check_inputs(self, inputs: Mapping[str, Any]) -> None:
        for name in self._narrowed:
            values: Array = inputs[name]
            if isinstance(values, np.ndarray) and not (  # pyright: ignore[reportUnnecessaryIsInstance]
                _INT32.min <= values.min() <= values.max() <= _INT32.max
            ):
                raise InvalidInputError(
                    f"the input {name!r} has a value beyond 32 bits, which WebGPU would cut off"
                )

    def check_outputs(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Removes the overrun flag from the outputs. Raises if it is set, as CPU kernels would."""
        if any(outputs.pop(name) > 0 for name in self.overrun_outputs):
            raise IndexError("an index that the model looks up is out of range")
        return outputs

    def _find_cpu_nodes(self, graph: ir.Graph) -> list[str]:
        varying = computed_from(graph, (v for v in graph.inputs if not v.is_initializer()))
        on_shapes = {node.name for node in graph.all_nodes() if varying.isdisjoint(node.outputs)}
        return [
            f"{node.op_type} {node.name!r}"
            for part in self.native.get_provider_graph_assignment_info()
            if part.ep_name in CPU.providers
            for node in part.get_nodes()
            if node.name not in on_shapes
        ]
