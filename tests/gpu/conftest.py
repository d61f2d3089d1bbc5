"""Conformance and parity on a GPU provider: `make test-gpu`, or `make test-swiftshader`."""

import contextlib
import functools
import os
import tempfile
from unittest import mock

import onnx
import onnxruntime
import pytest

from motorpool.engine import load_policy
from motorpool.engine.onnx import device_pass
from motorpool.engine.onnx.choosing import choose_device

from ..support import kinds

DEVICE = os.environ.get("MOTORPOOL_TEST_DEVICE", "cuda")
LOSSLESS = ["+pinned", "+graphs", "+overlap", "+images"]
ALL_LOSSLESS = "".join(LOSSLESS)


@pytest.fixture(scope="session")
def device():
    return choose_device(DEVICE)


@pytest.fixture(scope="session", autouse=True)
def short_runs(device):
    """Then a few dozen rows are several runs, and outgrow a pool. Thousands would take a software
    adapter minutes.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_pass, "_MAX_ROWS", 16)
        patch.setattr(device_pass, "_CAPTURED_POOL_BYTES", 1)
        yield


@contextlib.contextmanager
def copies_to_host():
    """Gathers those that ONNX Runtime puts inside the graphs that are loaded on the device."""
    copies, start = [], onnxruntime.InferenceSession

    def start_and_look(model, options, providers, **others):
        if providers and providers[0][0] == "CPUExecutionProvider":
            return start(model, options, providers, **others)
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            options.optimized_model_filepath = file.name
            session = start(model, options, providers, **others)
            nodes = onnx.load(file.name, load_external_data=False).graph.node
        copies.extend(node.input[0] for node in nodes if node.op_type == "MemcpyToHost")
        return session

    with mock.patch.object(onnxruntime, "InferenceSession", start_and_look):
        yield copies


@functools.cache
def loaded(name, options=""):
    """Tests share these, since their episodes are their own."""
    with copies_to_host() as copies:
        model = load_policy(kinds.source(name), device=DEVICE + options)
    assert not copies, "a pass leaves the device"
    assert (model.spec.findings["device"], model.spec.findings["cpu_nodes"]) == (DEVICE, [])
    return model
