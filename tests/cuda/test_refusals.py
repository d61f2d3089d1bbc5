"""A card that computes nothing, or that the wheel has no code for; and what the user is told."""

import pytest

from motorpool.core import PolicyError
from motorpool.engine import load_policy
from motorpool.engine.onnx import placement
from motorpool.engine.pairs import Pairs

from ..support import graphs, kinds
from ..support.processes import motorpool

EVERY_KIND = [*kinds.GRAPHS, *kinds.STORED, *kinds.IMPORTED, *kinds.LANGUAGE, *kinds.RELEASED]


@pytest.mark.parametrize("name", EVERY_KIND)
def test_dead_kernels_stop_the_load_even_without_pairs(name, monkeypatch):
    monkeypatch.setattr(Pairs, "verify", lambda *_: 0.0)
    with pytest.raises(PolicyError, match=r"cuda \(Stand-in.*\) disagrees with the CPU"):
        load_policy(kinds.source(name), device="cuda")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lstm", "+graphs"),
        ("lstm", "+pinned+overlap"),
        ("language", "+fp16"),
        ("stored bundle", "+fp16"),
    ],
)
def test_and_with_any_option(name, options):
    with pytest.raises(
        PolicyError, match=r"disagrees with the CPU|doesn't reproduce recorded pair"
    ):
        load_policy(kinds.source(name), device=f"cuda{options}")


@pytest.mark.parametrize(
    ("name", "options", "parts"),
    [
        ("lstm", "", {"'actions'", "'h_out'", "'c_out'"}),
        ("camera", "+images", {"'actions'", "the image 'pixels'"}),
        ("smolvla", "", {"prefill", "decoded token", "KV cache", "embedding", "denoiser"}),
    ],
)
def test_each_part_of_a_model_is_compared(name, options, parts, monkeypatch):
    """The first to disagree would hide the others, so each in turn is the only one that does."""
    monkeypatch.setattr(Pairs, "verify", lambda *_: 0.0)
    named = ""
    for index in range(len(parts)):
        answers = iter([0.0] * index + [1.0])
        monkeypatch.setattr(placement, "difference", lambda *_, left=answers: next(left))
        with pytest.raises(PolicyError, match="disagrees") as refusal:
            load_policy(kinds.source(name), device=f"cuda{options}")
        named += str(refusal.value)
    assert {part for part in parts if part in named} == parts


def test_a_server_on_dead_kernels_never_becomes_ready():
    said = motorpool("serve", kinds.source("mlp"), "--listen", "127.0.0.1:0", code=1)
    assert "disagrees with the CPU" in said
    assert "ready" not in said


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(("capability", "shown"), [("100", "10.0"), ("70", "7.0")])
def test_a_card_that_the_wheel_has_no_code_for_is_named(device, capability, shown):
    card = {"STAND_IN_CAPABILITY": capability, "VK_ICD_FILENAMES": "none"}
    said = motorpool("inspect", kinds.source("mlp"), "--device", device, env=card, code=1)
    assert f"has no code for the Stand-in, compute capability {shown}" in said
    assert "--device webgpu" in said


@pytest.mark.usefixtures("trusting")
def test_a_node_with_no_kernel_is_named_but_arithmetic_on_shapes_is_not(tmp_path):
    text = """(float[N, 4] obs) => (float[N, 4] actions) {
        rows = Shape <end = 1> (obs)  shape = Concat <axis = 0> (rows, rest)
        x = Neg(obs)  [heading] y = Atan(x)  z = Neg(y)  actions = Reshape(z, shape) }"""
    policy = load_policy(graphs.write(tmp_path / "a.onnx", text, rest=[4]), device="cuda")
    assert policy.spec.findings["cpu_nodes"] == ["Atan 'heading'"]


@pytest.mark.usefixtures("trusting")
@pytest.mark.parametrize("name", ["language", "lstm"])
def test_onnx_runtime_writes_nothing_into_the_log(name, capfd):
    load_policy(kinds.source(name), device="cuda")
    assert capfd.readouterr().err == ""
