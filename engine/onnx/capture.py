"""Replays a whole pass with one launch, as a graph that was captured at load."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime as ort

from ..device_lock import DEVICE_LOCK
from .device_session import DeviceSession

_NOT_CAPTURED = -1
_Shapes = tuple[tuple[int, ...], ...]


class CapturedSession:
    """Runs a session at just the shapes that it was captured at.

    ONNX Runtime requires that each graph keeps its tensors' addresses, and that one thread runs
    them all.
    """

    def __init__(
        self,
        session: DeviceSession,
        examples: Iterable[Mapping[str, Any]],
        to_host: Sequence[str],
        on_device: Mapping[str, Any],
    ) -> None:
        """As for `Session.run`, with the inputs of one run for each shape. An OrtValue that is
        both an input and an output, as a pool is, is used where it lies.
        """
        self._session = session
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="graphs")
        self._graphs: dict[_Shapes, _CapturedGraph] = {}
        for number, inputs in enumerate(examples):
            arguments = session, number, inputs, [*to_host, *session.overrun_outputs], on_device
            self._graphs[_shapes(inputs)] = self._thread.submit(_CapturedGraph, *arguments).result()

    def run(self, inputs: Mapping[str, Any], *_: object) -> dict[str, Any]:
        """As `Session.run`, for the outputs that it was captured with."""
        self._session.check_inputs(inputs)
        outputs = self._thread.submit(self._graphs[_shapes(inputs)].replay, inputs).result()
        return self._session.check_outputs(outputs)


class _CapturedGraph:
    def __init__(
        self,
        session: DeviceSession,
        number: int,
        inputs: Mapping[str, Any],
        to_host: Sequence[str],
        on_device: Mapping[str, Any],
    ) -> None:
        self._native, self._options, upload = (
            session.native,
            _run_options(number),
            session.device.upload,
        )
        self._inputs = {n: upload(v.copy()) for n, v in inputs.items() if isinstance(v, np.ndarray)}
        self._io_binding = io_binding = self._native.io_binding()
        for name, value in {**inputs, **self._inputs}.items():
            io_binding.bind_ortvalue_input(name, value)
        for name in to_host:
            io_binding.bind_output(name)
        for name, value in on_device.items():
            io_binding.bind_ortvalue_output(name, value)
        # A plain run gives the outputs' shapes, and builds cuDNN's plans.
        with DEVICE_LOCK.shared():
            self._native.run_with_iobinding(io_binding, _run_options(_NOT_CAPTURED))
        results = zip(to_host, io_binding.get_outputs(), strict=False)
        self._outputs = {name: upload(value.numpy()) for name, value in results}
        for name, value in self._outputs.items():
            io_binding.bind_ortvalue_output(name, value)
        with DEVICE_LOCK.exclusive():  # The first run under a graph's id captures it.
            self._native.run_with_iobinding(io_binding, self._options)

    def replay(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with DEVICE_LOCK.shared():
            for name, value in self._inputs.items():
                value.update_inplace(inputs[name])
            self._native.run_with_iobinding(self._io_binding, self._options)
            return {name: value.numpy() for name, value in self._outputs.items()}


def _shapes(inputs: Mapping[str, Any]) -> _Shapes:
    return tuple(
        tuple(values.shape if isinstance(values, np.ndarray) else values.shape())
        for _, values in sorted(inputs.items())
    )


def _run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
