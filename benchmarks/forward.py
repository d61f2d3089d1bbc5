"""Bare ONNX Runtime, as the limits and every peer run it. It imports in each peer's environment."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort

from .sides import Job, Observation

STATE = ("h_in", "c_in")
"""An LSTM's inputs, [1, rows, size]. Their next values follow the action in the outputs."""


def session(path: str, threads: int = 1, device: str = "cpu") -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if device == "cpu":
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    if device == "webgpu":
        options.add_provider_for_devices(_webgpu(), {"powerPreference": "high-performance"})
        model = ort.InferenceSession(path, options)
    else:
        ort.preload_dlls()
        model = ort.InferenceSession(path, options, [("CUDAExecutionProvider", {"use_tf32": "0"})])
    if model.get_providers() == ["CPUExecutionProvider"]:
        raise RuntimeError("ONNX Runtime fell back to the CPU")
    return model


@functools.cache
def _webgpu() -> list:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()][:1]


def zero_state(model: ort.InferenceSession, rows: int) -> dict[str, np.ndarray]:
    return {
        port.name: np.zeros((1, rows, port.shape[-1]), np.float32)
        for port in model.get_inputs()
        if port.name in STATE
    }


def alone(
    model: ort.InferenceSession, episode: Iterable[dict[str, np.ndarray]]
) -> Iterator[np.ndarray]:
    """The right answers: one episode's actions, a row at a time."""
    state = zero_state(model, 1)
    for observation in episode:
        action, *rest = model.run(None, {k: v[None] for k, v in observation.items()} | state)
        state = dict(zip(state, rest, strict=False))
        yield action[0]


class _Batched:
    """Some lanes and their state, on a graph with a batch axis."""

    def __init__(self, model: ort.InferenceSession, rows: np.ndarray) -> None:
        self._model, self._name = model, model.get_inputs()[0].name
        self._state = zero_state(model, len(rows))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        actions, *state = self._model.run(None, {self._name: rows, **self._state})
        self._state = dict(zip(self._state, state, strict=True))
        return actions


class _RowByRow:
    """The same on a graph whose batch is 1. Each row is bound once, which beats calling `run`."""

    def __init__(self, model: ort.InferenceSession, rows: np.ndarray) -> None:
        inputs, outputs = model.get_inputs(), model.get_outputs()
        self._rows = np.zeros_like(rows)
        self._actions = np.zeros((len(rows), *outputs[0].shape[1:]), np.float32)
        self._state = zero_state(model, len(rows))
        self._run, self._bindings = model._sess.run_with_iobinding, []
        for row in range(len(rows)):
            binding, state = model.io_binding(), [values[0, row] for values in self._state.values()]
            for bind, ports, first in (
                (binding.bind_input, inputs, self._rows[row]),
                (binding.bind_output, outputs, self._actions[row]),
            ):
                for port, values in zip(ports, [first, *state], strict=True):
                    bind(port.name, "cpu", 0, np.float32, port.shape, values.ctypes.data)
            self._bindings.append(binding._iobinding)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        self._rows[:] = rows
        for binding in self._bindings:
            self._run(binding, None)
        return self._actions.copy()


class Forward:
    """Actions for an observation, or for rows of them.

    A file that is recurrent, or whose batch is 1, is run for one set of lanes, whose state is kept
    here. The settings are `threads`, between which the rows are split, `intra_op`, the threads
    within each op, and `device`.
    """

    def __init__(self, job: Job) -> None:
        intra_op, device = job.settings.get("intra_op", 1), job.settings.get("device", "cpu")
        self._model = model = session(job.load.model.given, intra_op, device)
        self.inputs = [port for port in model.get_inputs() if port.name not in STATE]
        self._name, self._rank = self.inputs[0].name, len(self.inputs[0].shape)
        self._outputs = [port.name for port in model.get_outputs()]
        self._run = model._sess.run  # Without the wrapper's checks.
        self._threads = job.settings.get("threads", 1)
        self._pool = ThreadPoolExecutor(self._threads)
        self._kind = _RowByRow if self.inputs[0].shape[0] == 1 else _Batched
        self._is_one_call = self._kind is _Batched and self._threads == len(self._outputs) == 1
        self._shares: list[_Batched | _RowByRow] = []

    def __call__(self, observation: Observation) -> np.ndarray:
        if isinstance(observation, dict):
            if next(iter(observation.values())).ndim == self._rank:
                return self._run(self._outputs, observation, None)[0]
            return self({key: value[None] for key, value in observation.items()})[0]
        if observation.ndim < self._rank:
            return self._run(self._outputs, {self._name: observation[None]}, None)[0][0]
        if self._is_one_call:
            return self._run(self._outputs, {self._name: observation}, None)[0]
        return self._in_shares(observation)

    def _in_shares(self, observations: np.ndarray) -> np.ndarray:
        parts = np.array_split(observations, self._threads)
        self._shares = self._shares or [self._kind(self._model, rows) for rows in parts]
        others = [*map(self._pool.submit, self._shares[1:], parts[1:])]
        return np.concatenate([self._shares[0](parts[0]), *(other.result() for other in others)])
