"""Conformance and parity on a GPU provider: `make test-gpu`, or `make test-swiftshader`."""

import functools
import os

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


@functools.cache
def loaded(name, options=""):
    """Tests share these, since their episodes are their own."""
    model = load_policy(kinds.source(name), device=DEVICE + options)
    assert (model.spec.findings["device"], model.spec.findings["cpu_nodes"]) == (DEVICE, [])
    return model
