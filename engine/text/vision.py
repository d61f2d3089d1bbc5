"""SmolVLM's vision tower and connector: from pixels to embeddings for the decoder."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ...core.errors import PolicyError
from ...core.specs import Array
from ..kv import KvCore
from ..kv.weights import Shapes, Weights
from ..onnx.buckets import Buckets
from ..onnx.builder import GraphBuilder, Precision
from ..onnx.devices import CPU, Device, pass_threads
from ..onnx.placement import Placement, check_agreement
from ..onnx.session import Session

_TOWER = "model.vision_model"
_CONNECTOR = "model.connector.modality_projection.proj"
_CACHE_BYTES = 2**27
_Size = Annotated[int, msgspec.Meta(ge=1)]


class VisionShape(msgspec.Struct, frozen=True, kw_only=True):
    """Named as in config.json, which leaves out what is at these defaults."""

    scale_factor: _Size = 2
    hidden_size: _Size = 1152
    intermediate_size: _Size = 3072
    num_hidden_layers: _Size = 12
    num_attention_heads: _Size = 16
    image_size: _Size = 224
    patch_size: _Size = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VisionShape":
        try:
            shape = msgspec.convert(
                config["vision_config"] | {"scale_factor": config.get("scale_factor", 2)}, cls
            )
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise PolicyError(
                f"config.json: this vision_config isn't implemented: {error}"
            ) from None
        if shape.side % shape.scale_factor or shape.hidden_size % shape.num_attention_heads:
            raise PolicyError(
                "config.json: the vision tower's patches or heads don't divide evenly"
            )
        return shape

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    @property
    def num_cells(self) -> int:
        return (self.side // self.scale_factor) ** 2

    def tensor_shapes(self, decoder_size: int) -> Shapes:
        size, wide = self.hidden_size, self.intermediate_size
        layer = {f"self_attn.{name}_proj": (size, size) for name in ("q", "k", "v", "out")}
        layer |= {"mlp.fc1": (wide, size), "mlp.fc2": (size, wide)}
        biased: dict[str, tuple[int, ...]] = {
            "embeddings.patch_embedding": (size, 3, self.patch_size, self.patch_size),
            "post_layernorm": (size,),
        }
        for index in range(self.num_hidden_layers):
            for name, shape in (layer | {"layer_norm1": (size,), "layer_norm2": (size,)}).items():
                biased[f"encoder.layers.{index}.{name}"] = shape
        return {
            **{f"{_TOWER}.{name}.weight": shape for name, shape in biased.items()},
            **{f"{_TOWER}.{name}.bias": shape[:1] for name, shape in biased.items()},
            f"{_TOWER}.embeddings.position_embedding.weight": (self.side**2, size),
            f"{_CONNECTOR}.weight": (decoder_size, size * self.scale_factor**2),
        }


class VisionTower:
    """Encodes images between the KV core's passes. Recent embeddings are cached, since a chat's or
    an episode's earlier images come again at each turn.
    """

    def __init__(
        self, shape: VisionShape, weights: Weights, core: KvCore, device: Device, threads: int
    ) -> None:
        self.shape, self._core = shape, core
        # Never int8: it would save a fifth of the time, and move the embeddings by 3%.
        half = core.decoder.dtype == np.float16
        graph = _VisionGraph(shape, weights, "float16" if half else "float32")
        self._session = graph.load(device, threads)
        self._max_rows = 1 if device is CPU else 16  # One image fills a CPU.
        self._buckets = Buckets.for_cudnn(device, self._max_rows, graph.nodes)
        self._recent: OrderedDict[bytes, Array] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, pixels: Array, *, reuse: bool = True) -> Array:
        """float32[num_cells, hidden] from normalised float32[3, image_size, image_size]."""
        key = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        with self._lock:
            rows = self._recent.get(key) if reuse else None
        if rows is None:
            rows = self._core.batched(self._run, pixels, max_rows=self._max_rows)
        with self._lock:
            self._recent[key] = rows
            self._recent.move_to_end(key)
            if len(self._recent) * rows.nbytes > _CACHE_BYTES:
                self._recent.popitem(last=False)
        return rows

    def compare_with_cpu(self, weights: Weights) -> Placement:
        """Compares with float32 on the CPU. Raises PolicyError if they disagree."""
        device, side = self._session.device, self.shape.image_size
        pixels = np.random.default_rng(0).uniform(-1, 1, (2, 3, side, side)).astype(np.float32)
        plain = _VisionGraph(self.shape, weights, "float32").load(CPU, pass_threads())
        difference = check_agreement(
            device,
            "an image's embedding",
            np.stack(self._run([*pixels])),
            plain.run({"pixels": pixels}, ["embeddings"])["embeddings"],
            float16=self._core.decoder.dtype == np.float16,
        )
        return Placement(device, [self._session], [difference])

    def _run(self, images: Sequence[Array]) -> list[Array]:
        outputs = self._session.run({"pixels": self._buckets.pad(np.stack(images))}, ["embeddings"])
        return [rows.copy() for rows in outputs["embeddings"][: len(images)]]


class _VisionGraph(GraphBuilder):
    def __init__(self, shape: VisionShape, weights: Weights, precision: Precision) -> None:
        super().__init__(precision)
        self._shape, self._tensors = shape, weights
        patches = self.op(
            "Conv",
            self.cast("pixels", self.dtype),
            *self._parameters(f"{_TOWER}.embeddings.patch_embedding"),
            strides=[shape.patch_size] * 2,
        )
        x = self.op("Transpose", self.reshape(patches, 0, 0, -1), perm=[0, 2, 1])
        update = self.weight(weights[f"{_TOWER}.embeddings.position_embedding.weight"][None])
        for layer in (f"{_TOWER}.encoder.layers.{i}" for i in range(shape.num_hidden_layers)):
            x, normed = self._add_and_norm(x, update, f"{layer}.layer_norm1")
            update = self._attention(normed, f"{layer}.self_attn")
            x, normed = self._add_and_norm(x, update, f"{layer}.layer_norm2")
            wide = self._linear(normed, f"{layer}.mlp.fc1")
            update = self._linear(
                self.op("FastGelu", wide, domain="com.microsoft"), f"{layer}.mlp.fc2"
            )
        _, x = self._add_and_norm(x, update, f"{_TOWER}.post_layernorm")

        # Each square of scale_factor patches a side becomes one cell.
        squares, factor = shape.side // shape.scale_factor, shape.scale_factor
        x = self.op(
            "Transpose", self.reshape(x, 0, squares, factor, squares, -1), perm=[0, 1, 3, 2, 4]
        )
        x = self.reshape(x, 0, shape.num_cells, -1)
        projected = self.linear(x, weights[f"{_CONNECTOR}.weight"])
        self.cast(projected, np.float32, output="embeddings")

    def load(self, device: Device, threads: int) -> Session:
        return self.session({"pixels": np.float32}, ["embeddings"], device, threads)

    def _attention(self, x: str, name: str) -> str:
        attended = self.op(
            "MultiHeadAttention",
            *(self._linear(x, f"{name}.{part}_proj") for part in "qkv"),
            domain="com.microsoft",
            num_heads=self._shape.num_attention_heads,
            scale=(self._shape.hidden_size // self._shape.num_attention_heads) ** -0.5,
        )
        return self._linear(attended, f"{name}.out_proj")

    def _add_and_norm(self, x: str, update: str, name: str) -> tuple[str, str]:
        return self.add_and_norm(
            "SkipLayerNormalization",
            *(x, update, *self._parameters(name)),
            epsilon=self._shape.layer_norm_eps,
        )

    def _linear(self, x: str, name: str) -> str:
        product = self.linear(x, self._tensors[f"{name}.weight"])
        return self.op("Add", product, self.weight(self._tensors[f"{name}.bias"]))

    def _parameters(self, name: str) -> list[str]:
        return [self.weight(self._tensors[f"{name}.{kind}"]) for kind in ("weight", "bias")]
