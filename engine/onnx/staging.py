"""Quicker ways to get inputs onto a GPU."""

from typing import Any

import numpy as np

from ...adapters.images.files import PixelTable
from ...core.specs import Array
from .builder import GraphBuilder
from .cuda import pinned_bytes
from .devices import CPU, Device
from .graph import Port
from .placement import check_agreement


class PinnedBuffers:
    """Page-locked host memory for each input, on CUDA."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def stage(self, name: str, values: Array) -> Array:
        """A copy, which lasts until the next of that name."""
        if name not in self._buffers or len(self._buffers[name]) < values.nbytes:
            self._buffers[name] = pinned_bytes(1 << values.nbytes.bit_length())
        staged = self._buffers[name][: values.nbytes].view(values.dtype).reshape(values.shape)
        staged[...] = values
        return staged


class DevicePixels:
    """Turns 8-bit pixels into an input on the device, so that a quarter as much is uploaded."""

    def __init__(self, table: PixelTable, port: Port, device: Device) -> None:
        """Raises PolicyError if the device disagrees with the CPU."""
        graph, channels = GraphBuilder("float32"), len(table.levels)
        starts = graph.weight(np.arange(channels) * 256, np.int32)
        places = graph.op("Add", graph.cast("pixels", np.int32), starts)
        values = graph.op("Gather", graph.weight(table.levels.ravel()), places)
        if table.planar:
            values = graph.op("Transpose", values, perm=[0, 3, 1, 2])
        graph.cast(graph.reshape(values, -1, *port.shape[1:]), port.dtype, output="values")
        self.session, plain = (
            graph.session({"pixels": np.uint8}, ["values"], where, 1) for where in (device, CPU)
        )
        size = port.shape[-2:] if table.planar else port.shape[-3:-1]
        pixels = np.random.default_rng(0).integers(256, size=(2, *size, channels), dtype=np.uint8)
        expected = plain.run({"pixels": pixels}, ["values"])["values"]
        check_agreement(device, f"the image {port.name!r}", device.download(self(pixels)), expected)

    def __call__(self, pixels: Array) -> Any:
        return self.session.run({"pixels": pixels}, [], {"values": None})["values"]
