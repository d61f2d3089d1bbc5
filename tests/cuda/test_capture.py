"""CUDA graphs: when they are captured, and what else may happen meanwhile."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from motorpool.engine import load_policy
from motorpool.engine.kv import Segments, Text
from motorpool.engine.onnx import device_pass

from ..support import kinds
from .stand_in import calls

pytestmark = pytest.mark.usefixtures("trusting")


def act(policy, count):
    request = kinds.first_step(policy, count)
    (prediction,) = policy.answer([request])
    assert not prediction.faults
    policy.forget(request.episodes)


def allocating():
    """A Python policy that uses the GPU, as one in PyTorch would."""
    runtime, address = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()

    def model(observations):
        assert runtime.cudaMalloc(ctypes.byref(address), 8) == runtime.cudaFree(address) == 0
        return observations["obs"]

    return model


@pytest.mark.parametrize("name", ["mlp", "lstm", "camera", *kinds.RELEASED])
def test_every_graph_is_captured_at_load(name):
    with calls() as loading:
        policy = load_policy(kinds.source(name), device="cuda+graphs")
    assert 1 < len(loading["capture"]) <= 8
    with calls() as serving:
        for count in (sizes := (1, 2, 3, 17, 100, 300)):
            act(policy, count)
    assert len(serving["replay"]) == len(sizes)
    assert not serving["capture"] + serving["launch"] + serving["plan"] + serving["allocate"]
    assert "device" not in serving["wait"]
    assert not serving["stale"]


def test_a_capture_is_safe_beside_other_models_and_their_unloading(tmp_path, monkeypatch):
    monkeypatch.setattr(device_pass, "_CAPTURED_POOL_BYTES", 1)
    monkeypatch.setattr(device_pass, "_MAX_ROWS", 16)
    (tmp_path / "policy.toml").write_text(
        f'model = "{__name__}:allocating"\ninputs.obs.shape = [2]'
    )
    others = [
        load_policy(kinds.source("mlp"), device="cuda+graphs"),
        load_policy(kinds.source("lstm"), device="cuda+pinned"),
        load_policy(kinds.source("stored denoiser"), device="cuda"),
        load_policy(tmp_path),
    ]
    language = load_policy(kinds.source("language"), device="cuda")
    retiring = [load_policy(kinds.source("lstm"), device="cuda+pinned") for _ in range(20)]
    done = threading.Event()

    def prefill():
        with language.core.sequence(reuse=False) as sequence:
            sequence.prefill(Segments(Text(range(9))))

    def retire():
        del retiring[-1:]
        done.wait(0.02)

    def repeat(work, *arguments):
        while not done.is_set():
            work(*arguments)

    monkeypatch.setenv("STAND_IN_CAPTURE_MS", "30")
    with calls() as seen, ThreadPoolExecutor(8) as threads:
        running = [threads.submit(repeat, act, policy, 3) for policy in others]
        running += [threads.submit(repeat, work) for work in (prefill, retire)]
        running.append(
            threads.submit(repeat, lambda: load_policy(kinds.source("mlp"), device="cuda"))
        )
        try:
            policy = load_policy(kinds.source("lstm"), device="cuda+graphs")
            act(policy, 200)  # Its pools grow, so it is captured again.
        finally:
            done.set()
    assert not seen["forbidden"]
    assert len(seen["capture"]) == 2 * 5
    for thread in running:
        thread.result()
