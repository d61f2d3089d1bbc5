"""The device options that the CPU has too. tests/gpu and tests/cuda have the rest."""

import asyncio
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from motorpool.core import PolicyError, PredictRequest, new_episode_ids
from motorpool.core.conformance import CHECKS
from motorpool.core.specs import Terms
from motorpool.engine import load_policy
from motorpool.engine.importing import import_checkpoint
from motorpool.service.dispatch import Dispatch
from motorpool.service.limits import Limits

from ..support import checkpoints, kinds

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@each_check
@pytest.mark.parametrize("name", ["lstm", "camera"])
async def test_the_contract_with_overlap(name, check):
    await check(load_policy(kinds.source(name), device="cpu+overlap"))


@each_check
async def test_a_denoiser_reproduces_lerobot_and_keeps_the_contract(check):
    await check(load_policy(kinds.source("stored denoiser"), device="cpu"))


def test_a_token_action_policy_reproduces_its_training():
    policy = load_policy(kinds.source("token actions"), device="cpu")
    assert policy.spec.findings["pairs"]["count"] == 18


def test_a_model_runs_without_the_options_that_are_for_a_gpu():
    policy = load_policy(kinds.source("camera"), device="cpu+pinned+graphs+images+overlap")
    assert policy.spec.findings["options"] == ["overlap"]


async def test_with_overlap_the_next_batch_is_adapted_while_one_runs(monkeypatch):
    policy = load_policy(kinds.source("lstm"), device="cpu+overlap")
    adapted, inputs, run = threading.Semaphore(0), policy._pipeline.inputs, policy._forward.run

    def run_once_both_are_adapted(*arguments):
        assert adapted.acquire(timeout=5)
        assert adapted.acquire(timeout=5)
        adapted.release(2)
        return run(*arguments)

    monkeypatch.setattr(
        policy._pipeline, "inputs", lambda *a, **k: adapted.release() or inputs(*a, **k)
    )
    monkeypatch.setattr(policy._forward, "run", run_once_both_are_adapted)
    dispatch, seen = Dispatch(Limits(max_batch_rows=1)), {"obs": np.ones((1, 4))}
    dispatch.serve("m", policy)
    route = dispatch.resolve("m", Terms(), "test")
    requests = [PredictRequest(new_episode_ids(1), np.zeros(1, np.int64), seen) for _ in range(2)]
    replies = await asyncio.gather(*(dispatch.predict(route.id, r, None) for r in requests))
    assert [reply.faults for reply in replies] == [[]] * 2


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "for a GPU, cuda"),
        ("cpu+graph", "did you mean 'graphs'"),
        ("cpu+tensorrt", "needs CUDA"),
    ],
)
def test_a_wrong_device_is_named(device, message):
    with pytest.raises(PolicyError, match=message):
        load_policy(kinds.source("mlp"), device=device)


def test_a_language_model_that_overflows_half_precision_is_refused_it(tmp_path):
    weights = load_file(path := checkpoints.write(tmp_path / "in") / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 3e4
    save_file(weights, path)
    import_checkpoint(str(path.parent), folder := tmp_path / "out")
    assert load_policy(folder, device="cpu").spec.findings["language"]["precision"] == "float32"
    with pytest.raises(PolicyError, match=r"disagrees with the CPU.* without \+fp16"):
        load_policy(folder, device="cpu+fp16")
