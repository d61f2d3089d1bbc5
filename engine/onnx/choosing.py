"""From `--device` to a device that has started."""

import logging
import os

from ...core.errors import PolicyError
from ...core.host.machine import has_nvidia_card
from ..options import DeviceChoice, parse_device
from . import cuda, webgpu
from .devices import CPU, Device

log = logging.getLogger(__name__)

_STARTS = {CPU.name: lambda: CPU, cuda.NAME: cuda.start, webgpu.NAME: webgpu.start}


def choose_device(choice: DeviceChoice) -> Device:
    """Raises PolicyError, naming the cause, rather than quietly leave a GPU unused."""
    asked, options = parse_device(choice)
    try:
        device = _STARTS[_kind(choice)]()
    except cuda.UnsupportedCardError as error:
        if asked != "auto" or not webgpu.has_hardware():
            raise
        log.warning("using WebGPU, since ONNX Runtime has no CUDA code for the %s", error.card)
        device = webgpu.start()
    if "fp16" in options and not device.has_float16:
        raise PolicyError(f"+fp16 can't run on {device}, which has no 16-bit floats")
    if "tensorrt" in options and device.name != cuda.NAME:
        raise PolicyError("+tensorrt needs CUDA")
    return device


def is_gpu(choice: DeviceChoice) -> bool:
    """Whether `choose_device` would take one. This starts none."""
    return _kind(choice) != CPU.name


def _kind(choice: DeviceChoice) -> str:
    if (kind := parse_device(choice)[0]) != "auto":
        return kind
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return CPU.name  # The usual way to ask for no GPU.
    if cuda.is_installed() and has_nvidia_card():
        return cuda.NAME
    return webgpu.NAME if webgpu.has_hardware() else CPU.name
