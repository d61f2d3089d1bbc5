"""The real SmolVLM against transformers, and as a token-action policy."""

import huggingface_hub
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

from motorpool.core.text import Message
from motorpool.driver import connect
from motorpool.engine import load_language_model
from motorpool.engine.kv import Text

from ..support import peers
from ..support.processes import ROOT, Server, motorpool

pytestmark = pytest.mark.timeout(900)

QUESTION = "What colour is the circle?"


@pytest.fixture(scope="module")
def model():
    return load_language_model(peers.smolvlm(), device="cpu")


@pytest.fixture(scope="module")
def processor():
    folder = huggingface_hub.snapshot_download(peers.SMOLVLM, allow_patterns=["*.json"])
    return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


def picture(path, width, height):
    noise = np.random.default_rng(0).integers(225, 256, (height, width, 3), dtype=np.uint8)
    image, radius = PIL.Image.fromarray(noise), min(width, height) // 3
    PIL.ImageDraw.Draw(image).circle((width // 2, height // 2), radius, fill="red")
    image.save(path)
    return path


def their_inputs(processor, path):
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    image = transformers.image_utils.load_image(str(path))
    return processor(text=text, images=[image], return_tensors="pt")


def test_the_logits_on_an_image_and_text_are_transformers(tmp_path, model, processor):
    path = picture(tmp_path / "wide.png", 640, 150)
    inputs, tokens, logits = their_inputs(processor, path), [], []
    with model.core.sequence() as sequence:
        sequence.prefill(model.segments([Message("user", QUESTION, [path.read_bytes()])]))
        for _ in range(8):
            logits.append(sequence.logits)
            tokens.append(int(sequence.logits.argmax()))
            sequence.decode(tokens[-1])
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        peers.smolvlm(), dtype=torch.float32
    )
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], dim=1)
    with torch.no_grad():
        expected = reference(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -8:]
    difference = np.abs(expected.numpy() - logits).max()
    print(f"the logits differ by at most {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (64, 64), (3000, 7), (1025, 512)])
@pytest.mark.parametrize("sideways", [False, True])
def test_a_picture_is_cut_as_transformers_cuts_it(
    tmp_path, model, processor, monkeypatch, size, sideways
):
    path, tiles, ids = picture(tmp_path / "a.jpg", *size), [], []
    if sideways:
        image = PIL.Image.open(path)
        image.getexif()[PIL.Image.ExifTags.Base.Orientation] = 6
        image.save(path := tmp_path / "b.jpg", exif=image.getexif())
    monkeypatch.setattr(model.vision, "encode", lambda tile: tiles.append(tile) or np.zeros(64))
    source = model.segments([Message("user", QUESTION, [path.read_bytes()])])
    for segment in map(source.segment, range(source.num_segments)):
        ids += [*segment.tokens] if isinstance(segment, Text) else [49190] * len(segment)
    inputs = their_inputs(processor, path)
    assert ids == inputs["input_ids"][0].tolist()
    np.testing.assert_allclose(tiles, inputs["pixel_values"][0], atol=1e-6)


def test_generate_answers_about_a_picture(tmp_path):
    path = picture(tmp_path / "wide.png", 640, 150)
    answer = motorpool("generate", peers.smolvlm(), QUESTION, "--image", path, "--max-tokens", 12)
    assert "red" in answer.lower()


def test_it_serves_as_the_token_action_policy_in_the_docs(tmp_path):
    page = (ROOT / "docs" / "token-actions.md").read_text()
    bundle = peers.as_policy(peers.smolvlm(), tmp_path, page.split("```toml")[1].split("```")[0])
    rng, tasks = np.random.default_rng(0), ["stack the blocks", "write a poem", "say 99999999"]
    with Server(bundle) as server, connect(server.address) as policy, policy.lanes(3) as lanes:
        cameras = rng.integers(256, size=(3, 96, 128, 3), dtype=np.uint8)
        actions = lanes.act({"task": tasks, "camera": cameras, "joints": rng.normal(size=(3, 7))})
        chunks = lanes.last_reply.actions[""]
    assert (actions.shape, chunks.shape) == ((3, 7), (3, 4, 7))
    levels = (chunks.astype(float) + 1) * 500
    assert 0 <= levels.min() < levels.max() <= 1000
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
