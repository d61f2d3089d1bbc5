"""A graph, loaded by ONNX Runtime as it is given."""

import contextlib
import mmap
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ...core.errors import MotorpoolError, PolicyError
from .devices import CPU, Device

_NO_WAIT = ort.RunOptions()
_NO_WAIT.add_run_config_entry("disable_synchronize_execution_providers", "1")


class Session:
    """Several threads may run it at once. On a GPU, use `placement.load`."""

    def __init__(
        self,
        model: bytes | Path,
        device: Device,
        *,
        threads: int = 1,
        weight_files: Mapping[str, bytes | mmap.mmap] | None = None,
        weights: Mapping[str, Any] | None = None,
        once: bool = False,
        copy_files: bool = False,
    ) -> None:
        """External weights are in `weight_files` by location, or in `weights` by tensor name.

        A graph that is to run only `once` isn't optimised, which would take longer than the run.
        With `copy_files`, the session keeps only its own form of what `weight_files` hold.
        """
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Errors are raised as well as logged.
        # Idle threads would otherwise spin on cores that simulators need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if once:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        if weight_files:
            contents = [*weight_files.values()]
            options.add_external_initializers_from_files_in_memory(
                [*weight_files], contents, [*map(len, contents)]
            )
        if weight_files and not copy_files:
            self._weight_files = weight_files  # ONNX Runtime goes on reading them in place.
            options.add_session_config_entry(
                "session.use_external_initializer_file_buffers_directly", "1"
            )
        if weights is not None:
            values = [ort.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
            options.add_external_initializers(list(weights), values)
            # It would cache an allocation pattern for every shape.
            options.enable_mem_pattern = False
        if device is not CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        providers = [(name, dict(settings)) for name, settings in device.providers.items()]
        wanted, settings = providers[0]
        if device.plugin is not None:
            options.add_provider_for_devices([device.plugin], settings)
            providers = None
        self.device = device
        self.native = ort.InferenceSession(model, options, providers, enable_fallback=False)
        for content in (weight_files or {}).values():
            # The weights are repacked by now. Their mapped pages would still count as resident.
            if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                content.madvise(mmap.MADV_DONTNEED)
        if wanted not in self.native.get_providers():
            raise PolicyError(
                f"ONNX Runtime loaded the model without {wanted}; see its error above. "
                "--device cpu runs without it"
            )
        self.cpu_nodes: Sequence[str] = ()
        """On a GPU, the nodes that stay on the CPU, arithmetic on shapes aside."""

    def run(
        self,
        inputs: Mapping[str, Any],
        to_host: Sequence[str],
        on_device: Mapping[str, Any] | None = None,
        *,
        wait: bool = True,
    ) -> dict[str, Any]:
        """Inputs are contiguous arrays, or OrtValues on the device.

        Outputs named in `to_host` come back as arrays. Those in `on_device` stay there,
        written into the OrtValue given, or into a new one for None. Without `wait`, the work may
        only have been queued, and just this session's later runs may read them.
        """
        if not on_device:  # An IOBinding would cost as much as a small model's run.
            return dict(zip(to_host, self.native.run(to_host, inputs), strict=True))
        io_binding = self.native.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                io_binding.bind_cpu_input(name, value)
            else:
                io_binding.bind_ortvalue_input(name, value)
        for name in to_host:
            io_binding.bind_output(name)
        for name, value in on_device.items():
            if value is None:
                io_binding.bind_output(name, self.device.name)
            else:
                io_binding.bind_ortvalue_output(name, value)
        self.native.run_with_iobinding(io_binding, None if wait or to_host else _NO_WAIT)
        outputs = dict(zip([*to_host, *on_device], io_binding.get_outputs(), strict=True))
        for name in to_host:
            outputs[name] = outputs[name].numpy()
        return outputs

    def in_place(
        self, updated: Mapping[str, tuple[str, Any]], result: str
    ) -> Callable[[Mapping[str, Any]], Any]:
        """A function that runs the graph and returns `result`, for one thread at a time.

        `updated` has the inputs that are updated in place: for each, its output's name and the
        OrtValue that is bound to both.
        """
        io_binding = self.native.io_binding()
        io_binding.bind_output(result)
        for name, (output, value) in updated.items():
            io_binding.bind_ortvalue_input(name, value)
            io_binding.bind_ortvalue_output(output, value)

        def run(inputs: Mapping[str, Any]) -> Any:
            for name, values in inputs.items():
                io_binding.bind_cpu_input(name, values)
            io_binding.bind_output(result)  # Anew, since its shape varies.
            self.native.run_with_iobinding(io_binding)
            return io_binding.get_outputs_as_ortvaluevector()[0].numpy().copy()

        return run


def launch_a_kernel(device: Device) -> Session:
    """Raises if the device can't run a kernel, as when the build has no code for the card."""
    import onnx.parser  # A rollout's driver asks which device there is, and loads nothing.

    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    session = Session(onnx.parser.parse_model(text).SerializeToString(), device)
    session.run({"x": np.ones(1, np.float32)}, ["y"])
    return session


@contextlib.contextmanager
def explaining(failure: str) -> Generator[None]:
    """Raises any of ONNX Runtime's errors, which have no common base, as a PolicyError."""
    try:
        yield
    except MotorpoolError:
        raise
    except Exception as error:
        raise PolicyError(f"{failure}: {brief(error)}") from error


def brief(error: Exception) -> str:
    """The end of an ONNX Runtime error, which is where it says what is wrong."""
    text = " ".join(str(error).split()).rpartition(" was false. ")[2]
    return text if len(text) <= 240 else "... " + text[-240:].partition(" ")[2]
