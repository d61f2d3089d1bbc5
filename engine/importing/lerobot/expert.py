# pyright: basic, reportMissingImports=false
"""SmolVLA's action expert, split so that the work common to all denoising steps is done once.

A self-attention layer attends to the prefix's keys and values, and causally to the chunk. A
cross-attention layer attends only to projections of the prefix's keys and values.
"""

from typing import Any

import torch
from lerobot.policies.common.vla_utils import create_sinusoidal_pos_embedding
from torch.nn import functional

ROPE_THETA = 10_000
"""LeRobot uses this RoPE base for both models, whatever the VLM's config says."""


def _layers(model: Any) -> list[tuple[int, Any, bool]]:
    """For each expert layer: its VLM layer's index, the layer, and whether it cross-attends."""
    both = model.vlm_with_expert
    every, stride = both.self_attn_every_n_layers, both.num_vlm_layers // both.num_expert_layers
    return [
        (index, layer, "cross" in both.attention_mode and not (every > 0 and index % every == 0))
        for index, layer in zip(
            range(0, both.num_vlm_layers, stride), both.lm_expert.layers, strict=True
        )
    ]


def _turns(positions: torch.Tensor, head_size: int) -> torch.Tensor:
    """RoPE's cosines and sines, as [..., frames, 2, 1, head / 2]."""
    angles = positions[..., None] / ROPE_THETA ** (2 / head_size * torch.arange(head_size // 2))
    return torch.stack([angles.cos(), angles.sin()], dim=-2)[..., None, :]


class Encoder(torch.nn.Module):
    """Turns the output of `Decoder.read` into the keys and values that each layer attends to."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.frames = model, model.config.chunk_size
        tables = [f"{kind}{index}" for index, _, _ in _layers(model) for kind in ("keys", "values")]
        self.names = ["turns", "padding", *tables]
        self.widths = {"padding": 3} | dict.fromkeys(tables, 2)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        cells, lengths = inputs
        hidden = torch.arange(cells.shape[3]) >= lengths[:, None, None, None]
        outputs = [
            _turns(lengths[:, None] + torch.arange(self.frames), cells.shape[-1]),
            torch.where(hidden, -torch.inf, 0.0),
        ]
        for index, layer, crosses in _layers(self.model):
            projections = layer.self_attn.k_proj, layer.self_attn.v_proj
            for table, project in zip(cells[:, index].chunk(2, dim=1), projections, strict=True):
                if crosses:
                    flat = project(table.transpose(1, 2).flatten(2))
                    table = flat.unflatten(2, (-1, cells.shape[-1])).transpose(1, 2)
                outputs.append(table)
        return outputs


class Step(torch.nn.Module):
    """One Euler step, from noise at time 1 towards actions at time 0."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, config, both = model, model.config, model.vlm_with_expert
        self.kv_heads, self.head_size = both.num_key_value_heads, both.config.text_config.head_dim
        self.group, self.dt = both.num_attention_heads // self.kv_heads, -1 / config.num_steps
        times = torch.tensor([1 + step * self.dt for step in range(config.num_steps)])
        waves = create_sinusoidal_pos_embedding(
            times, both.expert_hidden_size, config.min_period, config.max_period, times.device
        )
        self.waves = torch.nn.Buffer(waves.float())
        frames = torch.arange(config.chunk_size)
        self.turns_from_zero = torch.nn.Buffer(_turns(frames[None], self.head_size))
        # As in the decoder, the query heads that share a KV head are laid out as extra frames.
        later = frames > frames.repeat_interleave(self.group)[:, None]
        self.causal = torch.nn.Buffer(torch.where(later, -torch.inf, 0.0))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        sample, step, turns, padding, *tables = inputs
        model, rows = self.model, sample.shape[0]
        x = model.action_in_proj(sample)
        x = torch.cat([x, self.waves[step][None].expand_as(x)], dim=2)
        x = model.action_time_mlp_out(functional.silu(model.action_time_mlp_in(x)))
        padding = padding.expand(-1, -1, len(self.causal), -1)
        with_chunk = torch.cat([padding, self.causal.expand(rows, 1, -1, -1)], dim=3)
        for (_, layer, crosses), keys, values in zip(
            _layers(model), tables[::2], tables[1::2], strict=True
        ):
            attention, normed = layer.self_attn, _norm(x, layer.input_layernorm)
            queries = self._heads(
                attention.q_proj(normed), self.turns_from_zero if crosses else turns
            )
            if not crosses:
                own_keys = self._heads(attention.k_proj(normed), turns)
                keys = torch.cat([keys, own_keys.transpose(1, 2)], dim=2)
                own_values = self._heads(attention.v_proj(normed), None)
                values = torch.cat([values, own_values.transpose(1, 2)], dim=2)
            x = x + attention.o_proj(
                self._attend(queries, keys, values, padding if crosses else with_chunk)
            )
            x = x + layer.mlp(_norm(x, layer.post_attention_layernorm))
        velocity = model.action_out_proj(_norm(x, model.vlm_with_expert.lm_expert.norm))
        return sample + self.dt * velocity

    def _heads(self, flat: torch.Tensor, turns: torch.Tensor | None) -> torch.Tensor:
        heads = flat.unflatten(2, (-1, self.head_size))
        if turns is None:
            return heads
        (real, imaginary), (cos, sin) = heads.chunk(2, dim=3), turns.unbind(2)
        return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=3)

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        grouped = queries.unflatten(2, (self.kv_heads, self.group)).transpose(1, 2).flatten(2, 3)
        attended = functional.scaled_dot_product_attention(grouped, keys, values, mask)
        return attended.unflatten(2, (-1, self.group)).transpose(1, 2).flatten(2)


def _norm(x: torch.Tensor, layer: Any) -> torch.Tensor:
    return functional.rms_norm(x, layer.weight.shape, layer.weight, layer.variance_epsilon)
