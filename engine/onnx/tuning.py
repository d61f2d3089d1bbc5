"""What the device options change in a graph, and in the providers that load it."""

from collections.abc import Sequence, Set
from dataclasses import replace

import onnx

from ...core.errors import PolicyError
from .devices import Device
from .graph import MAX_INLINE_BYTES, Graph, Port, copy


def tuned_model(graph: Graph, model: onnx.ModelProto, options: Set[str]) -> onnx.ModelProto:
    """`model` is the graph's, as prepared."""
    if "fp16" not in options or "tensorrt" in options:
        return model
    from onnxruntime.transformers.float16 import convert_float_to_float16

    if graph.num_bytes > MAX_INLINE_BYTES:
        raise PolicyError(f"+fp16 converts models of up to {MAX_INLINE_BYTES:,} bytes")
    return convert_float_to_float16(copy(model), keep_io_types=True)


def tuned_device(device: Device, options: Set[str], ports: Sequence[Port], max_rows: int) -> Device:
    """`ports` are the graph's inputs, less its state."""
    if "graphs" in options:
        providers = {
            name: {**settings, **device.capture_settings}
            for name, settings in device.providers.items()
        }
        return replace(device, providers=providers)
    if "tensorrt" not in options:
        return device

    def shapes(rows: int) -> str:
        return ",".join(f"{port.name}:{'x'.join(map(str, port.for_rows(rows)))}" for port in ports)

    # Without a range, it would build its engine anew for each larger batch.
    sizes = {"min": 1, "opt": min(32, max_rows), "max": max_rows}
    tensorrt = {f"trt_profile_{name}_shapes": shapes(rows) for name, rows in sizes.items()}
    tensorrt["trt_fp16_enable"] = str("fp16" in options)
    return replace(device, providers={"TensorrtExecutionProvider": tensorrt, **device.providers})
