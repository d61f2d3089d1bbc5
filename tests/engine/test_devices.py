"""Choosing a device. The providers themselves are tried in tests/gpu and tests/cuda."""

import onnxruntime as ort
import pytest

from motorpool.core import PolicyError
from motorpool.engine import load_policy
from motorpool.engine.onnx import choosing, cuda, webgpu
from motorpool.engine.onnx.devices import CPU, Device
from motorpool.engine.onnx.session import Session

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
    assert choosing.choose_device("auto") is CPU
    with pytest.raises(PolicyError, match="no NVIDIA card"):
        choosing.choose_device("cuda")


def test_auto_refuses_a_card_that_fails_to_start(gpu_build, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for module in (choosing, cuda):
        monkeypatch.setattr(module, "has_nvidia_card", lambda: True)
    with pytest.raises(PolicyError, match="failed to start"):
        choosing.choose_device("auto")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_fell_back_to_the_cpu_is_refused(models):
    with pytest.raises(PolicyError, match="loaded the model without CUDA"):
        Session(
            models / "mlp.onnx", Device(name="cuda", providers={cuda.PROVIDER: {}}, tolerance=0)
        )


@pytest.fixture
def adapter(monkeypatch):
    """Makes the system list a GPU, behind which WebGPU finds this adapter."""

    def plug_in(*, is_software):
        found = webgpu.GpuAdapter("llvmpipe" if is_software else "Radeon", is_software, True)
        monkeypatch.setattr(webgpu, "_plugins", lambda: [object()])
        monkeypatch.setattr(webgpu, "_adapter", lambda: found)
        monkeypatch.setattr(webgpu, "launch_a_kernel", lambda device: None)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", raising=False)
    return plug_in


def test_auto_takes_a_real_adapter_unless_gpus_are_hidden(adapter, monkeypatch):
    adapter(is_software=False)
    assert str(choosing.choose_device("auto")) == "webgpu (Radeon)"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choosing.choose_device("auto") is CPU


def test_a_display_chip_with_only_a_software_adapter_is_no_gpu(adapter):
    adapter(is_software=True)
    assert choosing.choose_device("auto") is CPU
    with pytest.raises(PolicyError, match="llvmpipe, which is software"):
        choosing.choose_device("webgpu")


def test_auto_takes_webgpu_for_a_card_that_cuda_has_no_code_for(adapter, gpu_build, monkeypatch):
    def start():
        raise cuda.UnsupportedCardError("B200")

    monkeypatch.setattr(choosing, "has_nvidia_card", lambda: True)
    monkeypatch.setitem(choosing._STARTS, "cuda", start)
    adapter(is_software=False)
    assert choosing.choose_device("auto").name == "webgpu"
    with pytest.raises(PolicyError, match="no code for the B200"):
        choosing.choose_device("cuda")
    adapter(is_software=True)
    with pytest.raises(PolicyError, match="no code for the B200"):
        choosing.choose_device("auto")
