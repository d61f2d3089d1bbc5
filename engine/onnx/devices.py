"""Where a graph runs, and its ONNX Runtime sessions."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ...core.errors import PolicyError
from ...core.machine import has_nvidia_card, usable_cpus
from ..loading import DeviceChoice, parse_device

_MAX_THREADS = 16
_CUDA = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Device:
    name: str
    providers: tuple[Any, ...]
    tolerance: float
    """How far a batched output may be from the CPU's at batch 1, as a share of its size."""


CPU = Device("cpu", ("CPUExecutionProvider",), tolerance=1e-5)
# TF32, which is on by default, keeps only 10 bits of each float32 factor.
CUDA = Device("cuda", ((_CUDA, {"use_tf32": "0"}), *CPU.providers), tolerance=2e-4)


def choose_device(choice: DeviceChoice) -> Device:
    """Raises PolicyError, naming the cause, rather than quietly leave a GPU unused."""
    # This is true of the GPU build even on a machine with no GPU.
    gpu_build, (kind, _) = _CUDA in ort.get_available_providers(), parse_device(choice)
    if kind == "cpu" or (kind == "auto" and not (gpu_build and has_nvidia_card())):
        return CPU
    if not gpu_build:
        raise _no_cuda(
            "this is the CPU build of ONNX Runtime. Uninstall onnxruntime, whose files overwrite "
            "the GPU build's, and install motorpool's `gpu` extra"
        )
    if not has_nvidia_card():
        raise _no_cuda("no NVIDIA card is visible (see nvidia-smi -L and CUDA_VISIBLE_DEVICES)")
    with contextlib.redirect_stdout(io.StringIO()) as missing:  # It prints what it can't load.
        ort.preload_dlls()
    try:
        # A session would only warn and use the CPU. An allocation raises the cause.
        ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), CUDA.name, 0)
    except Exception as error:
        raise _no_cuda(f"it failed to start: {missing.getvalue()}{error}".strip()) from None
    return CUDA


def pass_threads() -> int:
    """How many threads one forward pass may use."""
    return min(usable_cpus(), _MAX_THREADS)


def _no_cuda(cause: str) -> PolicyError:
    return PolicyError(f"CUDA isn't available: {cause}. --device cpu runs without it")


class Session:
    """A loaded graph. Several threads may run it at once."""

    def __init__(
        self,
        model: bytes | Path,
        device: Device,
        *,
        threads: int = 1,
        folder: Path | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        """A model given as bytes has its external weights in `folder`, or in `weights`."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Errors are raised as well as logged.
        # Idle threads would otherwise spin on cores that simulators need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if folder is not None:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(folder)
            )
        if weights is not None:
            values = [ort.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
            options.add_external_initializers(list(weights), values)
            options.enable_mem_pattern = False  # It would keep a plan for every shape it has seen.
        self._device = device
        self.native = ort.InferenceSession(model, options, device.providers, enable_fallback=False)
        wanted = device.providers[0][0] if device.name == CUDA.name else None
        if wanted is not None and wanted not in self.native.get_providers():
            raise _no_cuda(
                f"ONNX Runtime loaded the model on the CPU, or without {wanted}; see its warning"
            )

    def run(
        self,
        inputs: Mapping[str, Any],
        to_host: Sequence[str],
        on_device: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Inputs are contiguous arrays, or OrtValues on the device.

        Outputs named in `to_host` come back as arrays. Those in `on_device` stay there,
        written into the OrtValue given, or into a new one for None.
        """
        if not on_device:  # Nothing stays there, and a binding costs as much as a small model.
            return dict(zip(to_host, self.native.run(to_host, inputs), strict=True))
        binding = self.native.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in to_host:
            binding.bind_output(name)
        for name, value in on_device.items():
            if value is None:
                binding.bind_output(name, self._device.name)
            else:
                binding.bind_ortvalue_output(name, value)
        self.native.run_with_iobinding(binding)
        outputs = dict(zip([*to_host, *on_device], binding.get_outputs(), strict=True))
        for name in to_host:
            outputs[name] = outputs[name].numpy()
        return outputs

    def in_place(
        self, updated: Mapping[str, tuple[str, Any]], result: str
    ) -> Callable[[Mapping[str, Any]], Any]:
        """A run that gives `result`, for one thread at a time. `updated` has, by input name, an
        output's name and the OrtValue that is both; they are bound only once.
        """
        binding = self.native.io_binding()
        binding.bind_output(result)
        for name, (output, value) in updated.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(output, value)

        def run(inputs: Mapping[str, Any]) -> Any:
            for name, values in inputs.items():
                binding.bind_cpu_input(name, values)
            binding.bind_output(result)  # Anew, since its shape varies.
            self.native.run_with_iobinding(binding)
            return binding.get_outputs_as_ortvaluevector()[0].numpy().copy()

        return run
