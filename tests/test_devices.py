"""Choosing a device. The GPU build itself is tried in tests/slow/test_install.py."""

import onnxruntime as ort
import pytest

from motorpool.core import PolicyError
from motorpool.engine import load_policy
from motorpool.engine.onnx import devices

pytestmark = pytest.mark.skipif(
    "CUDAExecutionProvider" in ort.get_available_providers(), reason="about the CPU build"
)


@pytest.fixture
def gpu_build(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])


def test_cuda_on_the_cpu_build_names_the_build(models):
    with pytest.raises(PolicyError, match="CPU build of ONNX Runtime"):
        load_policy(models / "mlp.onnx", device="cuda")


def test_the_gpu_build_without_a_card_uses_the_cpu_only_for_auto(gpu_build, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto") is devices.CPU
    with pytest.raises(PolicyError, match="no NVIDIA card"):
        devices.choose_device("cuda")


def test_auto_refuses_a_card_that_fails_to_start(gpu_build, monkeypatch):
    monkeypatch.setattr(devices, "has_nvidia_card", lambda: True)
    with pytest.raises(PolicyError, match="failed to start"):
        devices.choose_device("auto")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_fell_back_to_the_cpu_is_refused(models):
    with pytest.raises(PolicyError, match="loaded the model on the CPU"):
        devices.Session(models / "mlp.onnx", devices.CUDA)
