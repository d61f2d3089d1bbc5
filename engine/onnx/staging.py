"""Ways to feed a session that pay on a GPU. Each also runs on the CPU, where it can be tested."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime as ort

from ...adapters.images import PixelTable
from ...core.specs import Array
from .builder import GraphBuilder
from .devices import CUDA, Device, Session
from .graph import Port

_NOT_CAPTURED = -1


class PinnedBuffers:
    """Page-locked host memory for each input, which the card reads without a second staging."""

    def __init__(self, device: Device) -> None:
        # ONNX Runtime has loaded this already.
        self._cuda = ctypes.CDLL("libcudart.so.13") if device.name == CUDA.name else None
        self._buffers: dict[str, Array] = {}

    def stage(self, name: str, values: Array) -> Array:
        """A copy, which lasts until the next of that name."""
        if name not in self._buffers or len(self._buffers[name]) < values.nbytes:
            self._buffers[name] = self._allocate(1 << values.nbytes.bit_length())
        staged = self._buffers[name][: values.nbytes].view(values.dtype).reshape(values.shape)
        staged[...] = values
        return staged

    def _allocate(self, num_bytes: int) -> Array:
        if self._cuda is None:
            return np.empty(num_bytes, np.uint8)
        address = ctypes.c_void_p()
        if code := self._cuda.cudaMallocHost(ctypes.byref(address), ctypes.c_size_t(num_bytes)):
            raise MemoryError(f"cudaMallocHost failed with error {code}")
        memory = (ctypes.c_uint8 * num_bytes).from_address(address.value or 0)
        weakref.finalize(memory, self._cuda.cudaFreeHost, address)
        return np.ctypeslib.as_array(memory)


class CapturedGraphs:
    """A session that replays a CUDA graph for each shape of batch, so the shapes must be few.

    ONNX Runtime requires that each graph keeps its tensors' addresses, and that one thread runs
    them all.
    """

    def __init__(self, session: Session, device: Device) -> None:
        self._session, self._device = session, device
        self._captures: dict[tuple[tuple[int, ...], ...], _Capture] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="graphs")

    def run(
        self,
        inputs: Mapping[str, Any],
        to_host: Sequence[str],
        on_device: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """As `Session.run`, but what stays on the device lasts only until the next run."""
        outputs = self._thread.submit(self._replay, inputs).result()
        host = {name: outputs[name].numpy().copy() for name in to_host}
        return host | {name: outputs[name] for name in on_device or ()}

    def _replay(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        shapes = tuple(
            tuple(values.shape if isinstance(values, np.ndarray) else values.shape())
            for _, values in sorted(inputs.items())
        )
        if shapes not in self._captures:
            self._captures[shapes] = _Capture(
                self._session, self._device, inputs, len(self._captures)
            )
        return self._captures[shapes].replay(inputs)


class _Capture:
    def __init__(
        self, session: Session, device: Device, like: Mapping[str, Any], number: int
    ) -> None:
        self._session, self._options = session.native, _run_options(number)
        host = {name: v if isinstance(v, np.ndarray) else v.numpy() for name, v in like.items()}
        names = [output.name for output in self._session.get_outputs()]
        results: Any = self._session.run(names, host, _run_options(_NOT_CAPTURED))
        self._inputs, self._outputs = (
            {
                name: ort.OrtValue.ortvalue_from_shape_and_type(v.shape, v.dtype, device.name, 0)
                for name, v in tensors
            }
            for tensors in (host.items(), zip(names, results, strict=True))
        )
        self._binding = self._session.io_binding()
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def replay(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, values in inputs.items():
            self._inputs[name].update_inplace(values)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding, self._options)
        return self._outputs


def _run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class DevicePixels:
    """Turns 8-bit pixels into an input on the device, so that a quarter as much is uploaded."""

    def __init__(self, table: PixelTable, port: Port, device: Device) -> None:
        graph = GraphBuilder("float32")
        starts = graph.weight(np.arange(3) * 256, np.int32)
        places = graph.op("Add", graph.cast("pixels", np.int32), starts)
        values = graph.op("Gather", graph.weight(table.levels.ravel()), places)
        if table.planar:
            values = graph.op("Transpose", values, perm=[0, 3, 1, 2])
        graph.cast(graph.reshape(values, -1, *port.shape[1:]), port.dtype, output="values")
        self._session = graph.session({"pixels": np.uint8}, ["values"], device, 1)

    def __call__(self, pixels: Array) -> Any:
        return self._session.run({"pixels": pixels}, [], {"values": None})["values"]
