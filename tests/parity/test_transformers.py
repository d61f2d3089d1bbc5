"""The decoder, tokenizer and chat template against transformers'."""

import numpy as np
import pytest

from motorpool.core.text import Message
from motorpool.engine import load_language_model
from motorpool.engine.kv import Segments, Text

from ..support import checkpoints, peers

CHAT = [
    Message("system", "You plan for a kitchen robot. " * 30),
    Message("user", "The café's mug 🤖 is in the closed cupboard.\n\n  What are the steps?"),
]


def assert_same(core, folder, prompt, count):
    expected = peers.call("reference", folder=folder, prompt=prompt, count=count)
    sequence, differences = core.sequence(), []
    sequence.prefill(Segments(Text(prompt)))
    for token, logits in zip(expected["tokens"], expected["logits"], strict=True):
        differences.append(np.abs(sequence.logits - logits).max())
        assert sequence.logits.argmax() == token
        sequence.decode(token)
    print(f"the logits differ by at most {max(differences):.1e}")
    assert max(differences) < 1e-3


def test_smollm2():
    folder = peers.smollm2()
    model = load_language_model(folder, device="cpu")
    prompt = model.prompt(CHAT).tolist()
    assert prompt == peers.call(
        "chat_prompt",
        folder=folder,
        messages=[{"role": m.role, "content": m.content} for m in CHAT],
    )
    assert_same(model.core, folder, prompt, 32)


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_each_option_of_the_config(tmp_path, variant):
    folder = checkpoints.write(tmp_path, **checkpoints.VARIANTS[variant])
    assert_same(checkpoints.core(folder), folder, list(range(200)), 8)
