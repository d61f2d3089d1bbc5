"""Builds a decoder whose keys and values live in flat pools. No exporter emits this graph.

For B sequences of Q new positions each, which attend to W cells. A position is projected to H
vectors: its query heads, its key heads, then its value heads.

    x        [B, Q, hidden]        embeddings
    cos, sin [1, B * Q * H, head / 2]  for each vector. Value heads get an angle of 0.
    queries  [B, kv, Q * group, 2] which vectors are each key head's queries
    fresh    [B * Q * 2 * kv]      which are keys and values
    write    [1, B * Q * 2 * kv, 1]    the pool rows that those go to
    keys, values [B, kv, W]        the pool rows to read
    mask     [B, 1, Q * group, W]  0 where a query may attend, else -inf
    gathered [B, Q, heads, 3]      where each head's result is in [B, kv, Q * group]
    last     [B]                   which of the B * Q positions get logits
    pool<i>  [2 * kv * cells, head], also bound as the output new_pool<i>

The indices are worked out once a pass, in place of reshapes and transposes in every layer.
"""

import numpy as np

from ..onnx.builder import GraphBuilder, Precision
from ..onnx.devices import Device
from ..onnx.session import Session
from .architecture import Architecture
from .weights import Weights

_INDICES = ("queries", "fresh", "write", "keys", "values", "gathered", "last")


class DecoderGraph(GraphBuilder):
    def __init__(self, architecture: Architecture, weights: Weights, precision: Precision) -> None:
        super().__init__(precision)
        self._shape, self._tensors = architecture, weights
        x, normed = "x", self._norm("x", "model.layers.0.input_layernorm")
        for layer in range(architecture.num_layers):
            name, last = f"model.layers.{layer}", layer == architecture.num_layers - 1
            rotated, pool = self._write(normed, layer)
            if last and not architecture.has_head:
                break  # Only the last layer's keys and values are needed.
            x, normed = self._add_and_norm(
                x, self._read(rotated, pool, name), f"{name}.post_attention_layernorm"
            )
            following = "model.norm" if last else f"model.layers.{layer + 1}.input_layernorm"
            x, normed = self._add_and_norm(x, self._mlp(normed, name), following)
        x = self.op("Gather", self.reshape(normed, -1, architecture.hidden_size), "last")
        if architecture.has_head:
            x = self._project(
                x, "model.embed_tokens" if architecture.tied_embeddings else "lm_head"
            )
        self.cast(x, np.float32, output="logits")

    def load(self, device: Device, threads: int) -> Session:
        pools = [f"pool{layer}" for layer in range(self._shape.num_layers)]
        types = dict.fromkeys(("x", "cos", "sin", "mask", *pools), self.dtype)
        types |= dict.fromkeys(_INDICES, np.dtype(np.int64))
        return self.session(types, ["logits", *(f"new_{p}" for p in pools)], device, threads)

    def _write(self, x: str, layer: int) -> tuple[str, str]:
        """Every head's vector after RoPE, and the pool with the new keys and values in it."""
        name = f"model.layers.{layer}.self_attn"
        packed = self._project(x, *(f"{name}.{part}_proj" for part in "qkv"))
        vectors = self.reshape(packed, 1, -1, self._shape.head_size)
        rotated = self.op("RotaryEmbedding", vectors, "cos", "sin", num_heads=1)
        fresh = self.op("Gather", rotated, "fresh", axis=1)
        pool = self.op("ScatterND", f"pool{layer}", "write", fresh, output=f"new_pool{layer}")
        return rotated, pool

    def _read(self, rotated: str, pool: str, layer: str) -> str:
        attended = self._attend(self.op("GatherND", rotated, "queries"), pool)
        by_position = self.op("GatherND", attended, "gathered")
        return self._project(self.reshape(by_position, 0, 0, -1), f"{layer}.self_attn.o_proj")

    def _attend(self, queries: str, pool: str) -> str:
        """The one place to change for a paged or flash kernel."""
        keys, values = (self.op("Gather", pool, rows) for rows in ("keys", "values"))
        return self.op(
            "Attention", queries, keys, values, "mask", scale=self._shape.head_size**-0.5
        )

    def _mlp(self, x: str, layer: str) -> str:
        gate = self.op(
            "QuickGelu",
            self._project(x, f"{layer}.mlp.gate_proj"),
            domain="com.microsoft",
            alpha=1.0,
        )
        return self._project(
            self.op("Mul", gate, self._project(x, f"{layer}.mlp.up_proj")),
            f"{layer}.mlp.down_proj",
        )

    def _norm(self, x: str, name: str) -> str:
        scale = self.weight(self._tensors[f"{name}.weight"])
        return self.op("RMSNormalization", x, scale, epsilon=self._shape.norm_epsilon)

    def _add_and_norm(self, x: str, update: str, name: str) -> tuple[str, str]:
        return self.add_and_norm(
            "SkipSimplifiedLayerNormalization",
            *(update, x, self.weight(self._tensors[f"{name}.weight"])),
            epsilon=self._shape.norm_epsilon,
        )

    def _project(self, x: str, *names: str) -> str:
        """The outputs of these linear layers, side by side."""
        matrix = np.concatenate([self._tensors[f"{name}.weight"] for name in names])
        y = self.linear(x, matrix)
        if names[0].rpartition(".")[2] not in self._shape.biased:
            return y
        bias = np.concatenate([self._tensors[f"{name}.bias"] for name in names])
        return self.op("Add", y, self.weight(bias))


def reader(num_layers: int, precision: Precision, device: Device) -> Session:
    """From `rows` [B, 1, heads, W] of each pool, float32 `cells` [B, layers, heads, W, head]."""
    graph, pools = GraphBuilder(precision), [f"pool{layer}" for layer in range(num_layers)]
    layers = graph.op("Concat", *(graph.op("Gather", pool, "rows") for pool in pools), axis=1)
    graph.cast(layers, np.float32, output="cells")
    return graph.session(
        {"rows": np.int64, **dict.fromkeys(pools, graph.dtype)}, ["cells"], device, 1
    )
