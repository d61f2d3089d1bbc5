"""Starts ONNX Runtime's CUDA provider, and says why if it can't."""

import contextlib
import ctypes
import functools
import io
import sys
import weakref

import numpy as np
import onnxruntime as ort

from ...core.errors import PolicyError
from ...core.host.machine import has_nvidia_card
from ...core.specs import Array
from ..device_lock import DEVICE_LOCK
from .devices import Device
from .session import brief, launch_a_kernel

NAME = "cuda"
PROVIDER = "CUDAExecutionProvider"
_SETTINGS = {
    "use_tf32": "0",  # It is on by default, and keeps only 10 bits of each float32 factor.
    # All of a session's runs share one stream, so one can follow another with no wait between.
    "use_ep_level_unified_stream": "1",
}
_NO_CODE_FOR_THE_CARD = ("NoKernelImageForDevice", "ARCH_MISMATCH")
_CAPABILITY_ATTRIBUTES = (75, 76)  # cudaDevAttrComputeCapabilityMajor, and Minor.


class UnsupportedCardError(PolicyError):
    def __init__(self, card: str) -> None:
        super().__init__(card)
        self.card = card

    def __str__(self) -> str:
        return (
            f"onnxruntime-gpu {ort.__version__} has no code for the {self.card}. "
            "--device webgpu, with motorpool's `webgpu` extra, runs on it"
        )


def is_installed() -> bool:
    """This is true of the GPU build even on a machine with no GPU."""
    return PROVIDER in ort.get_available_providers()


def start() -> Device:
    """Raises PolicyError."""
    if not is_installed():
        raise _unavailable(
            "this is the CPU build of ONNX Runtime. Uninstall onnxruntime, whose files overwrite "
            "the GPU build's, and install motorpool's `gpu` extra"
        )
    if not has_nvidia_card():
        raise _unavailable("no NVIDIA card is visible (see nvidia-smi -L and CUDA_VISIBLE_DEVICES)")
    with DEVICE_LOCK.shared():
        return _started()


def pinned_bytes(size: int) -> Array:
    """Page-locked host memory, which the card copies from directly."""
    address = ctypes.c_void_p()
    with DEVICE_LOCK.shared():
        if code := _runtime().cudaMallocHost(ctypes.byref(address), ctypes.c_size_t(size)):
            raise MemoryError(f"cudaMallocHost failed with error {code}")
        memory = DEVICE_LOCK.track((ctypes.c_uint8 * size).from_address(address.value or 0))
    weakref.finalize(memory, _free_pinned, address).atexit = False
    return np.ctypeslib.as_array(memory)


@functools.cache
def _started() -> Device:
    with contextlib.redirect_stdout(io.StringIO()) as missing:  # It prints what it can't load.
        ort.preload_dlls()
    card = None
    try:
        # A session would only warn and use the CPU. An allocation raises the cause.
        ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), NAME, 0)
        device = Device(
            name=NAME,
            providers={PROVIDER: _SETTINGS},
            tolerance=2e-4,
            card=(card := _card()),
            capture_settings={"enable_cuda_graph": "1"},
        )
        launch_a_kernel(device)
    except Exception as error:
        if card is not None and any(sign in str(error) for sign in _NO_CODE_FOR_THE_CARD):
            raise UnsupportedCardError(card) from None
        where = f" on the {card}" if card else ""
        raise _unavailable(
            f"it failed to start{where}: {missing.getvalue()}{brief(error)}"
        ) from None
    return device


def _card() -> str:
    properties = ctypes.create_string_buffer(4096)  # A cudaDeviceProp, which begins with the name.
    _runtime().cudaGetDeviceProperties(properties, 0)
    major, minor = digits = ctypes.c_int(), ctypes.c_int()
    for digit, attribute in zip(digits, _CAPABILITY_ATTRIBUTES, strict=True):
        _runtime().cudaDeviceGetAttribute(ctypes.byref(digit), attribute, 0)
    return f"{properties.value.decode()}, compute capability {major.value}.{minor.value}"


@functools.cache
def _runtime() -> ctypes.CDLL:
    """The CUDA runtime library, which ONNX Runtime has loaded already."""
    return ctypes.CDLL("cudart64_13.dll" if sys.platform == "win32" else "libcudart.so.13")


def _free_pinned(address: ctypes.c_void_p) -> None:
    with DEVICE_LOCK.shared():
        _runtime().cudaFreeHost(address)


def _unavailable(cause: str) -> PolicyError:
    return PolicyError(f"CUDA isn't available: {cause}. --device cpu runs without it")
