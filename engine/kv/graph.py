"""Builds a decoder whose keys and values live in flat pools. No exporter emits this graph.

For B sequences of Q new positions each, which attend to W cells. A position is projected to H
vectors: its query heads, its key heads, then its value heads.

    x        [B, Q, hidden]        embeddings
    cos, sin [1, B * Q * H, head / 2]  for each vector. Values turn by an angle of 0.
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

from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...core.specs import Array
from .architecture import Architecture
from .weights import Weights

Precision: TypeAlias = Literal["float32", "float16", "int8"]

_INT8_BLOCK = 32
_INDICES = ("queries", "fresh", "write", "keys", "values", "gathered", "last")


class DecoderGraph:
    def __init__(self, architecture: Architecture, weights: Weights, precision: Precision) -> None:
        self._shape, self._weights, self._precision = architecture, weights, precision
        self.dtype = np.dtype(np.float16 if precision == "float16" else np.float32)
        self._nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Array] = {}
        """The weights, which the model only names, since protobuf stops at 2 GB."""

        x, normed = "x", self._norm("x", "model.layers.0.input_layernorm")
        for layer in range(architecture.num_layers):
            name, last = f"model.layers.{layer}", layer == architecture.num_layers - 1
            x, normed = self._add_and_norm(
                x, self._attention(normed, layer), f"{name}.post_attention_layernorm"
            )
            following = "model.norm" if last else f"model.layers.{layer + 1}.input_layernorm"
            x, normed = self._add_and_norm(x, self._mlp(normed, name), following)
        x = self._op("Gather", self._reshape(normed, -1, architecture.hidden_size), "last")
        head = "model.embed_tokens" if architecture.tied_embeddings else "lm_head"
        self._op("Cast", self._project(x, head), output="logits", to=onnx.TensorProto.FLOAT)

    def serialize(self) -> bytes:
        real, whole = helper.np_dtype_to_tensor_dtype(self.dtype), onnx.TensorProto.INT64
        pools = [f"pool{layer}" for layer in range(self._shape.num_layers)]
        types = dict.fromkeys(("x", "cos", "sin", "mask", *pools), real)
        types |= dict.fromkeys(_INDICES, whole)
        graph = helper.make_graph(
            self._nodes,
            "decoder",
            [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()],
            [onnx.ValueInfoProto(name=name) for name in ("logits", *(f"new_{p}" for p in pools))],
        )
        for name, values in self.initializers.items():
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            tensor = graph.initializer.add(name=name, data_type=kind, dims=values.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="in memory")
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=11, opset_imports=opsets).SerializeToString()

    def _attention(self, x: str, layer: int) -> str:
        name = f"model.layers.{layer}.self_attn"
        packed = self._project(x, *(f"{name}.{part}_proj" for part in "qkv"))
        vectors = self._reshape(packed, 1, -1, self._shape.head_size)
        turned = self._op("RotaryEmbedding", vectors, "cos", "sin", num_heads=1)
        fresh = self._op("Gather", turned, "fresh", axis=1)
        pool = self._op("ScatterND", f"pool{layer}", "write", fresh, output=f"new_pool{layer}")
        attended = self._attend(self._op("GatherND", turned, "queries"), pool)
        by_position = self._op("GatherND", attended, "gathered")
        return self._project(self._reshape(by_position, 0, 0, -1), f"{name}.o_proj")

    def _attend(self, queries: str, pool: str) -> str:
        """The one place to change for a paged or flash kernel."""
        keys, values = (self._op("Gather", pool, rows) for rows in ("keys", "values"))
        return self._op("Attention", queries, keys, values, "mask")

    def _mlp(self, x: str, layer: str) -> str:
        gate = self._op(
            "QuickGelu",
            self._project(x, f"{layer}.mlp.gate_proj"),
            domain="com.microsoft",
            alpha=1.0,
        )
        return self._project(
            self._op("Mul", gate, self._project(x, f"{layer}.mlp.up_proj")),
            f"{layer}.mlp.down_proj",
        )

    def _norm(self, x: str, name: str) -> str:
        scale = self._weight(self._weights[f"{name}.weight"].astype(self.dtype))
        return self._op("RMSNormalization", x, scale, epsilon=self._shape.norm_epsilon)

    def _add_and_norm(self, x: str, update: str, name: str) -> tuple[str, str]:
        inputs = [update, x, self._weight(self._weights[f"{name}.weight"].astype(self.dtype))]
        total, normed = f"sum{len(self._nodes)}", f"v{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(
                "SkipSimplifiedLayerNormalization",
                inputs,
                [normed, "", "", total],
                domain="com.microsoft",
                epsilon=self._shape.norm_epsilon,
            )
        )
        return total, normed

    def _project(self, x: str, *names: str) -> str:
        """The outputs of these linear layers, side by side."""
        matrix = np.concatenate([self._weights[f"{name}.weight"] for name in names])
        outputs, inputs = matrix.shape
        if self._precision == "int8" and inputs % _INT8_BLOCK == 0:
            levels, scales = map(self._weight, _quantized(matrix))
            options: dict[str, Any] = {
                "K": inputs,
                "N": outputs,
                "bits": 8,
                "block_size": _INT8_BLOCK,
                "accuracy_level": 4,
            }
            y = self._op("MatMulNBits", x, levels, scales, domain="com.microsoft", **options)
        else:
            y = self._op(
                "MatMul", x, self._weight(np.ascontiguousarray(matrix.T).astype(self.dtype))
            )
        if names[0].rpartition(".")[2] not in self._shape.biased:
            return y
        bias = np.concatenate([self._weights[f"{name}.bias"] for name in names])
        return self._op("Add", y, self._weight(bias.astype(self.dtype)))

    def _reshape(self, x: str, *shape: int) -> str:
        sizes = self._op("Constant", value=numpy_helper.from_array(np.array(shape, np.int64)))
        return self._op("Reshape", x, sizes)

    def _weight(self, values: Array) -> str:
        self.initializers[name := f"w{len(self.initializers)}"] = values
        return name

    def _op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"v{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output


def _quantized(matrix: Array) -> tuple[Array, Array]:
    """Symmetric 8-bit blocks about 128, and the scale of each."""
    blocks = matrix.astype(np.float32).reshape(len(matrix), -1, _INT8_BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=-1), np.finfo(np.float32).tiny) / 127
    return (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8), scales
