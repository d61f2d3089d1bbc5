"""Loads a proven graph again, with the device options that change its session."""

from collections.abc import Sequence, Set
from dataclasses import replace

from ...core.errors import MotorpoolError, PolicyError
from ..loading import LOSSY_OPTIONS
from .devices import CUDA, Device, Session
from .graph import MAX_INLINE_BYTES, Graph, Port, copy
from .preparation import Prepared
from .proof import brief
from .staging import CapturedGraphs

SESSION_OPTIONS = frozenset({"graphs", *LOSSY_OPTIONS})


def tuned(
    graph: Graph,
    prepared: Prepared,
    device: Device,
    options: Set[str],
    *,
    threads: int,
    max_rows: int,
) -> Session | CapturedGraphs:
    """A lossless result is proven as the graph was. A lossy one is left to the recorded pairs."""
    try:
        model = prepared.model
        if "fp16" in options and "tensorrt" not in options:
            from onnxruntime.transformers.float16 import convert_float_to_float16

            if graph.num_bytes > MAX_INLINE_BYTES:
                raise PolicyError(f"+fp16 converts models of up to {MAX_INLINE_BYTES:,} bytes")
            model = convert_float_to_float16(copy(model), keep_io_types=True)
        device = _with_providers(device, options, prepared.ports, max_rows)
        plain = Session(
            model.SerializeToString(), device, threads=threads, folder=graph.path.parent
        )
        session = CapturedGraphs(plain, device) if "graphs" in options else plain
        if prepared.prove is not None and not options & LOSSY_OPTIONS:
            prepared.prove(session)
    except MotorpoolError:
        raise
    except Exception as error:
        wanted = "+".join(sorted(options & SESSION_OPTIONS))
        raise PolicyError(f"{graph.path} doesn't run with +{wanted}: {brief(error)}") from error
    return session


def _with_providers(
    device: Device, options: Set[str], ports: Sequence[Port], max_rows: int
) -> Device:
    if device is not CUDA:
        if "tensorrt" in options:
            raise PolicyError("+tensorrt needs CUDA")
        return device
    (cuda, settings), *others = device.providers
    if "tensorrt" not in options:
        captured = {"enable_cuda_graph": "1"} if "graphs" in options else {}
        return replace(device, providers=((cuda, settings | captured), *others))

    def shapes(rows: int) -> str:
        return ",".join(f"{port.name}:{'x'.join(map(str, port.for_rows(rows)))}" for port in ports)

    # Without a range, it would build its engine anew for each larger batch.
    sizes = {"min": 1, "opt": min(32, max_rows), "max": max_rows}
    tensorrt = {f"trt_profile_{name}_shapes": shapes(rows) for name, rows in sizes.items()}
    tensorrt["trt_fp16_enable"] = str("fp16" in options)
    return replace(device, providers=(("TensorrtExecutionProvider", tensorrt), *device.providers))
