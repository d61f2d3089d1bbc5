"""Importing checkpoints, and the decoder that is built from them."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from motorpool.core.errors import InvalidInputError, PolicyError
from motorpool.engine import load_token_engine
from motorpool.engine.importing import import_checkpoint
from motorpool.engine.kv import Segments, Text

from ..support import checkpoints

TOKENS = np.random.default_rng(0).integers(0, 256, 150)


def expected(folder, tokens=TOKENS):
    return checkpoints.plain_logits(folder, checkpoints.embed(folder, tokens).astype(float))


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_prefill_and_decoding_match_a_plain_forward_pass(tmp_path, variant):
    folder = checkpoints.write(tmp_path, **checkpoints.VARIANTS[variant])
    sequence = checkpoints.core(folder).sequence()
    sequence.prefill(Segments(Text(TOKENS[:-1])))
    np.testing.assert_allclose(sequence.logits, expected(folder, TOKENS[:-1]), atol=1e-3)
    np.testing.assert_allclose(sequence.decode(TOKENS[-1]), expected(folder), atol=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.05), ("int8", 0.4)])
def test_lower_precisions_are_close(tmp_path, precision, tolerance):
    folder = checkpoints.write(tmp_path)
    sequence = checkpoints.core(folder, precision=precision).sequence()
    sequence.prefill(Segments(Text(TOKENS)))
    assert 1e-4 < np.abs(sequence.logits - expected(folder)).max() < tolerance


def test_a_bundle_stands_without_its_source(tmp_path):
    source = checkpoints.write(tmp_path / "source", dtype=ml_dtypes.bfloat16)
    wanted = expected(source)
    import_checkpoint(str(source), tmp_path / "bundle")
    source.rename(tmp_path / "gone")
    engine = load_token_engine(tmp_path / "bundle", device="cpu")
    engine.prefill(TOKENS.tolist())
    np.testing.assert_allclose(engine.next_logits([]), wanted * 1000, atol=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": 32}, "should be floats of"),
        ({"num_hidden_layers": 3}, "has no tensor"),
        ({"num_hidden_layers": 1}, "doesn't call for"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_attention_heads": None}, "lacks a setting"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, change, message):
    source = checkpoints.write(tmp_path / "source")
    (source / "config.json").write_text(json.dumps(checkpoints.CONFIG | change))
    with pytest.raises(PolicyError, match=message):
        import_checkpoint(str(source), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_shards_are_read_and_a_used_folder_is_kept(tmp_path):
    source = checkpoints.write(tmp_path / "source")
    tensors = list(load_file(source / "model.safetensors").items())
    (source / "model.safetensors").unlink()
    for shard in (0, 1):
        save_file(dict(tensors[shard::2]), source / f"model-0000{shard + 1}-of-00002.safetensors")
    import_checkpoint(str(source), tmp_path / "bundle")
    with pytest.raises(InvalidInputError, match="isn't an empty folder"):
        import_checkpoint(str(source), tmp_path / "bundle")
    assert load_token_engine(tmp_path / "bundle").prefill([5, 6]) == 2


@pytest.mark.parametrize(
    ("kind", "message"), [("pi0", "motorpool serve my_policy:make"), ("act", "`export` extra")]
)
def test_a_lerobot_checkpoint_that_cannot_be_imported_is_shown_the_way(tmp_path, kind, message):
    (folder := tmp_path / "checkpoints" / "last" / "pretrained_model").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"type": kind}))
    with pytest.raises(PolicyError, match=message):
        import_checkpoint(str(tmp_path), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()
