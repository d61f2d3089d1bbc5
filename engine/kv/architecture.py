"""The shape of a Llama-family decoder, from a checkpoint's config.json."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import PolicyError, listed
from ...core.specs import Array

_HEADLESS = "SmolVLMModel"
_WITH_VISION = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration", _HEADLESS)
ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", *_WITH_VISION)
_ROPE_TYPES = ("default", "linear", "llama3")
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "use_sliding_window": (False, None),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "mrope_section": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
}
"""Options that would change the model's maths, and the values that leave it as implemented."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    has_head: bool
    """Without an LM head it gives no logits, and only writes cells for another model to read."""
    has_vision: bool
    tied_embeddings: bool
    biased: frozenset[str]
    """The projections, such as "q_proj", that have a bias."""
    frequencies: Array
    """float32[head_size / 2]: RoPE's inverse frequencies."""
    sections: tuple[int, ...]
    """M-RoPE sections: how many frequencies each component of a position drives. For text, all
    components are equal.
    """

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Raises PolicyError for what isn't implemented."""
        try:
            return cls._parse(config)
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise PolicyError(
                f"config.json lacks a setting, or has a wrong one: {error!r}"
            ) from None

    @classmethod
    def _parse(cls, config: dict[str, Any]) -> Self:
        named = config.get("architectures") or [str(config.get("model_type"))]
        if named[0] not in ARCHITECTURES:
            raise PolicyError(f"{named[0]!r} isn't implemented. These are: {listed(ARCHITECTURES)}")
        if named[0] in _WITH_VISION:
            if (kind := config["text_config"].get("model_type", "llama")) != "llama":
                raise PolicyError(f"config.json: a text model of type {kind!r} isn't implemented")
            shared = {
                key: config.get(key) for key in ("tie_word_embeddings", "quantization_config")
            }
            config = {"num_attention_heads": 32} | config["text_config"] | shared
        rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        for key, allowed in _ONLY_VALUES.items():
            if (value := (config | rope).get(key, allowed[0])) not in allowed:
                raise PolicyError(f"config.json: {key} = {value!r} isn't implemented")
        if set(config.get("layer_types") or ()) - {"full_attention"}:
            raise PolicyError("config.json: only layer_types of full_attention are implemented")

        heads = int(config["num_attention_heads"])
        kv_heads = int(config.get("num_key_value_heads") or heads)
        head_size = int(config.get("head_dim") or config["hidden_size"] // heads)
        if heads % kv_heads or head_size % 2:
            raise ValueError("the heads don't divide evenly")
        biased = {"q_proj", "k_proj", "v_proj"} if named[0] == "Qwen2ForCausalLM" else set[str]()
        if config.get("attention_bias"):
            biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
        if config.get("mlp_bias"):
            biased |= {"gate_proj", "up_proj", "down_proj"}
        theta = float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)
        epsilon = float(config.get("rms_norm_eps", 1e-6))
        if not (theta > 0 and epsilon >= 0):
            raise ValueError("rope_theta and rms_norm_eps must be positive numbers")
        return cls(
            num_layers=int(config["num_hidden_layers"]),
            hidden_size=int(config["hidden_size"]),
            mlp_size=int(config["intermediate_size"]),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            vocab_size=int(config["vocab_size"]),
            max_positions=int(config["max_position_embeddings"]),
            norm_epsilon=epsilon,
            has_head=named[0] != _HEADLESS,
            has_vision=named[0] in _WITH_VISION,
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            biased=frozenset(biased),
            frequencies=_frequencies(theta, head_size, rope),
            sections=(head_size // 2,),
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint must have."""
        hidden, table = self.hidden_size, (self.vocab_size, self.hidden_size)
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        projections = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (self.mlp_size, hidden),
            "mlp.up_proj": (self.mlp_size, hidden),
            "mlp.down_proj": (hidden, self.mlp_size),
        }
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": table}
        shapes["model.norm.weight"] = (hidden,)
        if self.has_head and not self.tied_embeddings:
            shapes["lm_head.weight"] = table
        for layer in (f"model.layers.{index}" for index in range(self.num_layers)):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"{layer}.{norm}.weight"] = (hidden,)
            for name, shape in projections.items():
                shapes[f"{layer}.{name}.weight"] = shape
                if name.partition(".")[2] in self.biased:
                    shapes[f"{layer}.{name}.bias"] = shape[:1]
        return shapes


def _frequencies(theta: float, head_size: int, rope: dict[str, Any]) -> Array:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _ROPE_TYPES:
        raise PolicyError(
            f"config.json: RoPE of type {kind!r} isn't implemented: {listed(_ROPE_TYPES)} are"
        )
    # Rounded where transformers rounds, since a large position magnifies the last bit.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        frequencies = frequencies / rope["factor"]
    elif kind == "llama3":
        # Low frequencies are divided by the factor and high ones kept, with a ramp between.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies.astype(np.float32)
