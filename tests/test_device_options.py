"""Conformance and parity on one device, with each option. `make test-gpu` runs these on CUDA."""

import asyncio
import os
import threading

import numpy as np
import pytest

from motorpool.core import PolicyError, PredictRequest, new_episode_ids
from motorpool.core.conformance import CHECKS
from motorpool.engine import load_language_model, load_policy
from motorpool.engine.importing import import_checkpoint
from motorpool.engine.kv import Segments, Text
from motorpool.service.batcher import Batcher
from motorpool.service.limits import Limits
from motorpool.service.metrics import ModelMetrics

from .support import checkpoints, graphs, released
from .support.local import play
from .support.processes import ROOT, motorpool
from .support.released import write_bundle

DEVICE = os.environ.get("MOTORPOOL_TEST_DEVICE", "cpu")
LOSSLESS = ["", "+pinned", "+graphs", "+overlap", "+images", "+pinned+graphs+overlap+images"]
NEAR = {"atol": 0, "rtol": 0} if DEVICE == "cpu" else {"atol": 1e-3, "rtol": 1e-3}
CAMERA = """
[[inputs.pixels.parts]]
from = "camera"
subtract = [0.4, 0.5, 0.6]
image = {resize = [6, 8], fit = "pad", model_layout = "chw", model_channels = "bgr", range = [0, 1]}
"""


@pytest.fixture(scope="module")
def policies(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("camera")
    text = """(float[1, 3, 6, 8] pixels) => (float[1, 2] actions) {
        flat = Flatten(pixels)  actions = MatMul(flat, w) }"""
    graphs.write(folder / "policy.onnx", text, w=(144, 2))
    camera = write_bundle(folder, "policy.onnx", CAMERA)
    return {"mlp": models / "mlp.onnx", "lstm": models / "lstm.onnx", "camera": camera}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("options", [LOSSLESS[0], LOSSLESS[-1]])
@pytest.mark.parametrize("name", ["lstm", "camera"])
async def test_the_contract(policies, name, options, check):
    await check(load_policy(policies[name], device=DEVICE + options))


async def assert_as_on_the_cpu(source, options):
    """Batches that grow and shrink, over several steps, against each episode alone."""
    policy, plain = load_policy(source, device=DEVICE + options), load_policy(source, device="cpu")
    assert policy.spec.findings["device"] == DEVICE
    episodes, rng, steps = new_episode_ids(37), np.random.default_rng(0), np.zeros(37, np.int64)
    for count in (5, 37, 1, 8, 19):
        observations = {
            key: rng.uniform(
                0, 256 if spec.image else 1, [count, *(n or 9 for n in spec.shape)]
            ).astype(spec.dtype)
            for key, spec in policy.spec.observations.items()
        }
        request = PredictRequest(episodes[:count], steps[:count].copy(), observations)
        reply = await policy.predict(request)
        assert not reply.faults
        for row in range(count):
            for key, expected in (
                await plain.predict(request.take(np.array([row])))
            ).actions.items():
                np.testing.assert_allclose(reply.actions[key][row], expected[0], **NEAR)
        steps[:count] += 1


@pytest.mark.parametrize("options", LOSSLESS)
@pytest.mark.parametrize("name", ["mlp", "lstm", "camera"])
async def test_an_option_changes_no_action(policies, name, options):
    await assert_as_on_the_cpu(policies[name], options)


@pytest.mark.released
@pytest.mark.parametrize("options", [LOSSLESS[0], LOSSLESS[-1]])
@pytest.mark.parametrize("name", ["playground_go1", "unitree_g1_lstm", "sb3_sac_halfcheetah"])
async def test_released_policies_act_as_on_the_cpu(name, options):
    await assert_as_on_the_cpu(released.model(name), options)


def test_with_images_only_8_bit_pixels_reach_the_forward_pass(policies, monkeypatch):
    policy, seen = load_policy(policies["camera"], device=f"{DEVICE}+images"), []
    run = policy._forward.run
    monkeypatch.setattr(policy._forward, "run", lambda i, c: seen.append(i["pixels"]) or run(i, c))
    play(policy, [np.zeros((12, 16, 3), np.uint8)])
    assert [(pixels.dtype, pixels.shape) for pixels in seen] == [(np.uint8, (1, 6, 8, 3))]


async def test_with_overlap_the_next_batch_is_adapted_while_one_runs(policies, monkeypatch):
    policy = load_policy(policies["lstm"], device=f"{DEVICE}+overlap")
    adapted, inputs, run = threading.Semaphore(0), policy._plan.inputs, policy._forward.run

    def run_once_both_are_adapted(*arguments):
        assert adapted.acquire(timeout=5)
        assert adapted.acquire(timeout=5)
        adapted.release(2)
        return run(*arguments)

    monkeypatch.setattr(policy._plan, "inputs", lambda batch: adapted.release() or inputs(batch))
    monkeypatch.setattr(policy._forward, "run", run_once_both_are_adapted)
    batcher, seen = Batcher(policy, Limits(), ModelMetrics()), {"obs": np.ones((1, 4))}
    requests = [PredictRequest(new_episode_ids(1), np.zeros(1, np.int64), seen) for _ in range(2)]
    assert [reply.faults for reply in await asyncio.gather(*map(batcher.predict, requests))] == [
        []
    ] * 2


def test_fp16_is_served_only_within_the_profiles_tolerance(tmp_path):
    model, device = graphs.mlp(tmp_path / "policy.onnx", 3, 1), f"{DEVICE}+fp16"
    with pytest.raises(PolicyError, match="needs a bundle with recorded pairs"):
        load_policy(model, device=device)
    motorpool("record", write_bundle(tmp_path, model.name), "--env", "Pendulum-v1")
    with pytest.raises(PolicyError, match="doesn't reproduce recorded pair"):
        load_policy(tmp_path, device=device)
    motorpool("record", write_bundle(tmp_path, model.name, "profile.atol = 0.02"), "--replace")
    assert 0 < load_policy(tmp_path, device=device).spec.findings["pairs"]["difference"] < 0.02


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "for a GPU, cuda"),
        ("cpu+graph", "did you mean 'graphs'"),
        ("cpu+tensorrt", "needs CUDA"),
    ],
)
def test_a_wrong_device_is_named(policies, device, message):
    with pytest.raises(PolicyError, match=message):
        load_policy(policies["mlp"], device=device)


def test_the_decoder_gives_the_plain_models_logits(tmp_path):
    import_checkpoint(str(checkpoints.write(tmp_path / "in")), folder := tmp_path / "out")
    model, tokens = load_language_model(folder, device=DEVICE), list(range(40))
    with model.core.sequence() as sequence:
        sequence.prefill(Segments(Text(tokens[:-1])))
        logits = sequence.decode(tokens[-1])
    expected = checkpoints.plain_logits(folder, checkpoints.embed(folder, tokens))
    np.testing.assert_allclose(logits, expected, atol=1e-4 if DEVICE == "cpu" else 5e-2)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
async def test_a_denoiser_reproduces_lerobot_and_keeps_the_contract(check):
    await check(load_policy(ROOT / "tests" / "formats" / "denoiser-1", device=DEVICE))


def test_a_token_action_policy_reproduces_its_training():
    findings = load_policy(ROOT / "examples" / "instructed", device=DEVICE).spec.findings
    assert (findings["device"], findings["pairs"]["count"]) == (DEVICE, 18)
