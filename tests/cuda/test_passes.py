"""Where each model's nodes land, and what one of its passes copies, launches and waits for."""

import math
import shutil

import numpy as np
import pytest

from motorpool.engine import load_language_model, load_policy
from motorpool.engine.kv import Segments, Text

from ..support import checkpoints, graphs, kinds
from .stand_in import calls

pytestmark = pytest.mark.usefixtures("trusting")

ONE_GRAPH = [*kinds.GRAPHS, "stored bundle", "act", *kinds.RELEASED]


def loaded(source, options=""):
    model = load_policy(source, device=f"cuda{options}")
    assert (model.spec.findings["device"], model.spec.findings["cpu_nodes"]) == ("cuda", [])
    return model


def a_pass(policy, count):
    """The calls for a batch of a size that it has seen, and the size of its chunks in bytes."""
    policy.answer([kinds.first_step(policy, count)])
    with calls() as seen:
        (prediction,) = policy.answer([kinds.first_step(policy, count, seed=1)])
    assert not prediction.faults
    assert not seen["tf32"]
    signature = policy._forward.signature  # Before the adapters, which may slice or widen them.
    frame = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in signature.outputs.values())
    return seen, count * signature.chunk * frame


@pytest.mark.parametrize("name", ONE_GRAPH)
def test_a_step_is_one_run_that_brings_back_only_its_results(name):
    policy = loaded(kinds.source(name))
    count = 4 if policy.spec.findings["batched"] else 1
    seen, action_bytes = a_pass(policy, count)
    state_flags = [4 * count] * policy.spec.recurrent  # A float a row says if its state is finite.
    assert sorted(seen["download"]) == sorted([action_bytes, *state_flags])
    assert seen["wait"] == ["stream"]
    assert not seen["allocate"]
    # Each input and, for state, the banks to read and to write. cuDNN's LSTM adds its lengths.
    num_inputs = len(policy.spec.findings["plan"]["inputs"])
    # ACT's queries are the same for every row, and for such a product cuBLAS takes three tables.
    more = 3 * (policy.spec.recurrent or name == "act")
    assert num_inputs <= len(seen["upload"]) <= num_inputs + more


def test_act_has_plain_convolutions_there():
    seen, _ = a_pass(loaded(kinds.source("act")), 1)
    assert seen["launch"].count("cudnnBackendExecute") == 20  # ResNet-18 has as many.
    assert len(seen["launch"]) < 200


@pytest.mark.parametrize("opset", [9, 17, 22, 23, 24])
@pytest.mark.parametrize(
    "node",
    [
        "Elu(x)",
        "Selu(x)",
        "Sign(x)",
        "MaxPool <kernel_shape = [1, 1]> (x)",
        "InstanceNormalization(x, scale, scale)",
    ],
)
def test_a_users_graph_is_brought_to_an_opset_that_has_the_kernels(tmp_path, node, opset):
    text = f"""(float[1, 2, 3, 3] obs) => (float[1, 18] actions) {{
        x = Neg(obs)  y = {node}  z = Mul(y, obs)  actions = Flatten(z) }}"""
    seen, action_bytes = a_pass(
        loaded(graphs.write(tmp_path / "a.onnx", text, opset=opset, scale=(2,))), 4
    )
    assert (seen["download"], seen["wait"]) == ([action_bytes], ["stream"])


def test_ops_newer_than_that_opset_go_with_it(tmp_path):
    text = """(float[1, 2, 3, 4] obs) => (float[1, 24] actions) {
        x = RMSNormalization(obs, scale)  y = Attention(x, x, x)
        z = Elu(y)  actions = Flatten(z) }"""
    seen, action_bytes = a_pass(
        loaded(graphs.write(tmp_path / "a.onnx", text, opset=23, scale=(4,))), 4
    )
    assert (seen["download"], seen["wait"]) == ([action_bytes], ["stream"])


@pytest.mark.parametrize("name", ["stored denoiser", "diffusion"])
def test_a_denoiser_waits_for_nothing_between_its_steps(tmp_path, name):
    folder = shutil.copytree(kinds.source(name), tmp_path / "shorter")
    (folder / "profile.json").unlink()
    text = (folder / "policy.toml").read_text()
    steps = int(text.partition("steps = ")[2].split()[0])
    (folder / "policy.toml").write_text(text.replace(f"steps = {steps}", "steps = 2"))
    (whole, _), (short, _) = (a_pass(loaded(source), 4) for source in (kinds.source(name), folder))
    # For the encoder, for the noise, which is uploaded all at once, and for the last step.
    assert whole["wait"] == short["wait"] == ["stream", "copy", "stream", "stream"]
    assert len(whole["download"]) == 1
    assert len(whole["upload"]) == len(short["upload"])
    assert 0 < (len(whole["launch"]) - len(short["launch"])) / (steps - 2) < 250


def test_smolvla_brings_back_each_passs_result_but_never_its_cells():
    policy = loaded(kinds.source("smolvla"))
    seen, _ = a_pass(policy, 1)
    hidden, tower = 4 * policy.model.core.decoder.architecture.hidden_size, policy.model.vision
    images, prefills, sample = [tower.shape.num_cells * hidden] * 2, [hidden] * 2, 6 * 32 * 4
    assert sorted(seen["download"]) == sorted([*images, *prefills, sample])
    # One for each of those, for gathering the cells and for the expert's encoder. None for a step.
    assert seen["wait"] == ["stream"] * 7


def test_a_token_action_policy_brings_back_only_logits():
    policy = loaded(kinds.source("token actions"))
    seen, _ = a_pass(policy, 1)
    assert set(seen["download"]) == {4 * policy.model.core.decoder.architecture.vocab_size}
    assert seen["wait"] == ["stream"] * len(seen["download"])


@pytest.mark.parametrize("options", ["", "+fp16"])
@pytest.mark.parametrize("name", kinds.LANGUAGE)
def test_a_language_model_writes_its_pool_in_place_and_brings_back_only_logits(name, options):
    model = loaded(kinds.source(name), options)
    assert model.spec.findings["language"]["precision"] == ("float16" if options else "float32")
    with model.core.sequence() as sequence:
        with calls() as prefill:
            sequence.prefill(Segments(Text(range(30))))
        with calls() as decode:
            sequence.decode(7)
    for seen in (prefill, decode):
        assert seen["download"] == [4 * checkpoints.CONFIG["vocab_size"]]
        assert (seen["wait"], seen["move"]) == (["stream"], [])


@pytest.mark.parametrize("name", ["camera", "act", "diffusion"])
def test_no_batch_size_has_cudnn_build_a_plan_twice(name):
    policy = loaded(kinds.source(name))

    def plans():
        with calls() as seen:
            for count in (*range(1, 20), 33, 70, 130, *[600, 1100, 2100] * (name == "camera")):
                policy.answer([kinds.first_step(policy, count)])
        return len(seen["plan"])

    assert plans() > 0
    assert plans() == 0


def test_nor_does_any_number_of_images():
    tower = load_language_model(kinds.source("vision-language"), device="cuda").vision

    def plans():
        with calls() as seen:
            for count in range(1, 17):
                assert len(tower._run([np.zeros((3, 32, 32), np.float32)] * count)) == count
        return len(seen["plan"])

    assert plans() > 0
    assert plans() == 0


def test_with_images_only_8_bit_pixels_are_uploaded():
    plain, pixels = (
        a_pass(loaded(kinds.source("camera"), o), 4)[0] for o in ("", "+images+pinned")
    )
    assert (plain["upload"], pixels["upload"]) == ([4 * 4 * 144], [4 * 144])
    assert not pixels["allocate"]
