"""The device gives what the CPU gives each episode alone."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest

from motorpool.core import PredictRequest, new_episode_ids
from motorpool.core.text import Message
from motorpool.engine import load_policy
from motorpool.engine.kv import Segments, Text

from ..support import checkpoints, graphs, kinds, lowered
from ..support.local import assert_near
from ..support.processes import motorpool
from ..support.released import write_bundle
from .conftest import ALL_LOSSLESS, DEVICE, LOSSLESS, copies_to_host, loaded


def assert_as_on_the_cpu(policy, source, counts=(5, 60, 1, 8, 19)):
    """Batches that grow and shrink, over several steps."""
    plain, rng = load_policy(source, device="cpu"), np.random.default_rng(0)
    episodes, steps = new_episode_ids(max(counts)), np.zeros(max(counts), np.int64)
    for count in counts:
        seen = kinds.observations(policy.spec, count, rng)
        request = PredictRequest(episodes[:count], steps[:count].copy(), seen)
        (reply,) = policy.answer([request])
        assert not reply.faults
        alone = [plain.answer([request.take(np.array([row]))])[0] for row in range(count)]
        for key, chunks in reply.actions.items():
            assert_near(chunks, np.concatenate([a.actions[key] for a in alone]), policy.tolerance)
        steps[:count] += 1


@pytest.mark.parametrize("options", ["", *LOSSLESS, ALL_LOSSLESS])
@pytest.mark.parametrize("name", kinds.GRAPHS)
def test_a_graph_with_each_option(name, options):
    assert_as_on_the_cpu(loaded(name, options), kinds.source(name))


@pytest.mark.parametrize("options", ["", ALL_LOSSLESS])
@pytest.mark.parametrize("name", kinds.RELEASED)
def test_a_released_policy(name, options):
    assert_as_on_the_cpu(loaded(name, options), kinds.source(name), counts=(3, 18, 1))


@pytest.mark.parametrize("name", [*kinds.STORED, *kinds.IMPORTED])
def test_a_bundle_reproduces_its_pairs_and_the_cpu(name):
    assert loaded(name).spec.findings["pairs"]["count"]
    assert_as_on_the_cpu(loaded(name), kinds.source(name), counts=(1, 3))


@pytest.mark.parametrize("name", lowered.CASES)
def test_an_op_that_a_provider_lacks_or_gets_wrong(tmp_path, name):
    with copies_to_host() as copies:
        policy = load_policy(path := lowered.write(tmp_path, name), device=DEVICE)
    assert copies == policy.spec.findings["cpu_nodes"] == []
    assert_as_on_the_cpu(policy, path, counts=(3,))


def test_the_decoder_gives_the_plain_models_logits(device):
    folder, tokens = kinds.source("language"), list(range(40))
    with loaded("language").core.sequence() as sequence:
        sequence.prefill(Segments(Text(tokens[:-1])))
        logits = sequence.decode(tokens[-1])
    expected = checkpoints.plain_logits(folder, checkpoints.embed(folder, tokens))
    assert_near(logits, expected, device.tolerance)


def test_a_picture_gives_the_cpus_logits(device):
    pixels = np.random.default_rng(0).integers(256, size=(40, 70, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "png")

    def logits(model):
        with model.core.sequence() as sequence:
            sequence.prefill(model.segments([Message("user", "what is it?", [file.getvalue()])]))
            return sequence.logits

    plain = load_policy(kinds.source("vision-language"), device="cpu")
    assert_near(logits(loaded("vision-language")), logits(plain), device.tolerance)


def test_models_run_and_load_side_by_side():
    sources = {name: kinds.source(name) for name in kinds.GRAPHS}

    def load_and_run(name, options):
        source = sources[name]
        assert_as_on_the_cpu(load_policy(source, device=DEVICE + options), source)

    names = [*kinds.GRAPHS] * 2
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(load_and_run, names, ["", "+graphs", "", "", "+graphs", "", "+graphs", ""])
        )


def test_half_precision_is_served_within_the_profiles_tolerance(tmp_path, device):
    if not device.has_float16:
        pytest.skip(f"{device} has no 16-bit floats")
    model = graphs.lstm(tmp_path / "policy.onnx", 3, 1)
    bundle = write_bundle(tmp_path, model.name, "profile.atol = 0.02")
    motorpool("record", bundle, "--env", "Pendulum-v1")
    assert load_policy(bundle, device=f"{DEVICE}+fp16").spec.findings["pairs"]["difference"] > 0
    findings = loaded("vision-language", "+fp16").spec.findings
    assert findings["difference_from_cpu"] > device.tolerance
