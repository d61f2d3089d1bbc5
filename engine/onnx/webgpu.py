"""Starts ONNX Runtime's WebGPU provider, which runs on Vulkan, Metal or Direct3D."""

import functools
import importlib.util
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import onnxruntime as ort

from ...core.errors import PolicyError
from .devices import Device
from .session import Session, brief, launch_a_kernel

NAME = "webgpu"
PROVIDER = "WebGpuExecutionProvider"
_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_MIN_RUNTIME = (1, 32)
"""Under an older ONNX Runtime, the provider's sessions can't run on several threads at once."""
_SETTINGS = {"enableInt64": "1", "powerPreference": "high-performance"}

_starting = threading.Lock()


@dataclass(frozen=True)
class GpuAdapter:
    name: str
    is_software: bool
    has_float16: bool


def has_hardware() -> bool:
    """Whether the extra is installed, and its provider would run on a real GPU."""
    with _starting:
        if _lacking() or not _plugins():
            return False
        adapter = _adapter()
    return adapter is not None and not adapter.is_software


def start() -> Device:
    """Raises PolicyError."""
    with _starting:
        if cause := _lacking():
            raise _unavailable(cause)
        if not _plugins() or (adapter := _adapter()) is None:
            raise _unavailable(
                "no GPU was found. On Linux it needs libvulkan.so.1 and the card's Vulkan driver. "
                f"To test on a software adapter, set {_ALLOW_SOFTWARE}=1"
            )
        if adapter.is_software and os.environ.get(_ALLOW_SOFTWARE) != "1":
            raise _unavailable(
                f"the only adapter is {adapter.name}, which is software. Install the card's "
                f"Vulkan driver or, for a test, set {_ALLOW_SOFTWARE}=1"
            )
        return _started(adapter)[0]


def keeping_on_cpu(device: Device, nodes: Iterable[str]) -> Device:
    """Pins these nodes to the CPU. Shapes computed on the GPU would have to be read back."""
    names = {"forceCpuNodeNames": "\n".join(nodes)}
    return replace(device, providers={PROVIDER: {**device.providers[PROVIDER], **names}})


@functools.cache
def _started(adapter: GpuAdapter) -> tuple[Device, Session]:
    """The session is kept, since the provider closes the device with its last one."""
    device = Device(
        name=NAME,
        providers={PROVIDER: _SETTINGS},
        tolerance=2e-4,
        card=adapter.name + ", a software adapter" * adapter.is_software,
        plugin=_plugins()[0],
        capture_settings={"enableGraphCapture": "1"},
        has_float16=adapter.has_float16,
        is_software=adapter.is_software,
    )
    try:
        return device, launch_a_kernel(device)
    except Exception as error:
        raise _unavailable(f"it failed to start on {adapter.name}: {brief(error)}") from None


def _lacking() -> str | None:
    if not all(map(importlib.util.find_spec, ("onnxruntime_ep_webgpu", "wgpu"))):
        return "install motorpool with the `webgpu` extra"
    if tuple(map(int, ort.__version__.split(".")[:2])) < _MIN_RUNTIME:
        return f"it needs ONNX Runtime {'.'.join(map(str, _MIN_RUNTIME))}, not {ort.__version__}"
    return None


@functools.cache
def _plugins() -> list[Any]:
    """One for each display device that the system lists, whether or not it has a driver."""
    import onnxruntime_ep_webgpu

    if not {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"} & os.environ.keys():
        # Mesa would look for a desktop to take its choice of card from, and print errors.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    ort.register_execution_provider_library(NAME, onnxruntime_ep_webgpu.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]


@functools.cache
def _adapter() -> GpuAdapter | None:
    """The adapter that the provider will get. The plugin list can't tell: a server's display chip
    is listed as a GPU, but its adapter is software.
    """
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    try:
        set_instance_extras(backends=["Primary"])  # Not OpenGL, which the provider doesn't use.
        found: Any = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        return None
    is_software = found.info["adapter_type"] == "CPU"
    return GpuAdapter(found.info["device"], is_software, "shader-f16" in found.features)


def _unavailable(cause: str) -> PolicyError:
    return PolicyError(f"WebGPU isn't available: {cause}. --device cpu runs without it")
