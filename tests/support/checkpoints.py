"""Tiny Llama-family checkpoints with random weights, and a plain forward pass to judge them by."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from motorpool.engine.kv import KvCore
from motorpool.engine.kv.architecture import Architecture
from motorpool.engine.kv.decoder import Decoder
from motorpool.engine.onnx.devices import CPU
from motorpool.engine.text.checkpoint import Checkpoint
from motorpool.engine.text.vision import VisionShape

from . import vocabularies

HIDDEN = 64
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 272,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
}
VISION = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "scale_factor": 2,
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    },
}
TILING = {"size": {"longest_edge": 64}}
SPECIALS = {name: {} for name in ("<s>", "</s>", "<image>", "<fake_token_around_image>")}
VISION_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% for p in m.content %}{{ p.text if 'text' in p else '<image>' }}{% endfor %}",
)
VARIANTS = {
    "llama": {},
    "qwen": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "tied, no groups": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "biases, own head size": {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3 rope": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
}


def write(folder, *, seed=0, dtype=np.float32, vision=False, arm=False, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config, rng = CONFIG | settings, np.random.default_rng(seed)
    shapes = Architecture.from_config(config).tensor_shapes()
    shapes |= (
        {"projections.arm.weight": (HIDDEN, 3), "projections.arm.bias": (HIDDEN,)} if arm else {}
    )
    if vision:
        config = VISION | {"text_config": config, "eos_token_id": 1}
        shapes = {name.replace("model.", "model.text_model."): s for name, s in shapes.items()}
        shapes |= VisionShape.from_config(config).tensor_shapes(HIDDEN)
        (folder / "preprocessor_config.json").write_text(json.dumps(TILING))
    tensors = {
        name: rng.normal("norm" in name, 0.2, shape).astype(dtype) for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(vocabularies.byte_level(SPECIALS if vision else None))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": VISION_TEMPLATE if vision else TEMPLATE, "eos_token": "</s>"})
    )
    return folder


def decoder(folder, *, cells=256, precision="float32", architecture=None):
    checkpoint = Checkpoint.read(folder)
    shape = architecture or checkpoint.architecture
    return Decoder(shape, checkpoint.weights, CPU, precision=precision, num_cells=cells, threads=1)


def core(folder, **options):
    return KvCore(decoder(folder, **options))


def embed(folder, tokens):
    return load_file(folder / "model.safetensors")["model.embed_tokens.weight"][tokens]


def plain_logits(folder, x, *, positions=None, visible=None):
    """After these embeddings, in float64 and with no cache.

    `positions` is [cells] or [cells, pairs], and `visible` is bool[cells, cells].
    """
    shape = Architecture.from_config(json.loads((folder / "config.json").read_text()))
    weights = {k: v.astype(float) for k, v in load_file(folder / "model.safetensors").items()}
    positions = np.arange(len(x)) if positions is None else positions
    angles = (positions.reshape(len(x), -1) * shape.frequencies)[:, None]
    visible = np.tri(len(x), dtype=bool) if visible is None else visible

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + shape.norm_epsilon)
        return x / scale * weights[f"{name}.weight"]

    def heads(x, *, turn):
        x = x.reshape(len(x), -1, shape.head_size)
        if turn:
            real, imaginary = np.split(x, 2, axis=-1)
            turned = (real + 1j * imaginary) * np.exp(1j * angles)
            x = np.concatenate([turned.real, turned.imag], axis=-1)
        return np.repeat(x, shape.num_heads // x.shape[1], axis=1)

    for layer in (f"model.layers.{index}" for index in range(shape.num_layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(h, f"{layer}.self_attn.{p}_proj"), turn=p != "v") for p in "qkv")
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / shape.head_size**0.5) * visible
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(h, f"{layer}.mlp.{p}_proj") for p in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if shape.tied_embeddings else "lm_head"
    return linear(norm(x[-1], "model.norm"), head)
