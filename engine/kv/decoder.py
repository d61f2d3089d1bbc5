"""Runs the decoder's graph over a pool of cells. The caller allocates the cells."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.specs import Array
from ..onnx.builder import Precision
from ..onnx.devices import Device
from .architecture import Architecture
from .graph import DecoderGraph, reader
from .weights import Weights

MAX_ROWS = 64
_WIDTH_STEP = 16
"""The attended length is padded to a multiple of this, so sums have one order in any batch."""


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One sequence's share of a pass."""

    embeddings: Array
    """[new, hidden]"""
    positions: Array
    """[sections, new]"""
    cells: Array
    """All of the sequence's cells, of which the last `new` are written."""
    bidirectional: bool = False


class Decoder:
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        device: Device,
        *,
        precision: Precision,
        num_cells: int,
        threads: int,
    ) -> None:
        self.architecture, self.num_cells, self.device = architecture, num_cells, device
        graph = DecoderGraph(architecture, weights, precision)
        self.dtype, self._table = graph.dtype, weights["model.embed_tokens.weight"]
        session = graph.load(device, threads)

        # The pool has extra cells. Padding reads one that stays zero, since even a masked NaN would
        # leak. Each row's padded position writes to a scratch cell of its own.
        self._zero_cell, stride = num_cells, num_cells + 1 + MAX_ROWS
        self._head_starts = np.arange(2 * architecture.num_kv_heads) * stride
        shape = (len(self._head_starts) * stride, architecture.head_size)
        self._pools = {
            f"pool{layer}": device.upload(np.zeros(shape, self.dtype))
            for layer in range(architecture.num_layers)
        }
        self._run = session.in_place(
            {name: (f"new_{name}", pool) for name, pool in self._pools.items()}, "logits"
        )
        self._reader = reader(architecture.num_layers, precision, device)
        self.sessions = [session, self._reader]
        self._section_of = np.repeat(np.arange(len(architecture.sections)), architecture.sections)
        self._group = architecture.num_heads // architecture.num_kv_heads

    def embed(self, tokens: Array) -> Array:
        return self._table[tokens].astype(self.dtype)

    def run(self, rows: Sequence[Row], *, decoding: bool) -> Array:
        """float32[rows, vocabulary]: the logits after each row. All must be equally long.

        With no head, each row's last hidden state stands in for them.
        """
        new = len(rows[0].embeddings)
        # A matrix of one row takes another kernel, which rounds differently.
        length = 2 if new == 1 and (self._group == 1 or not decoding) else new
        read, totals = self._padded([row.cells for row in rows])

        x = np.zeros((len(rows), length, self.architecture.hidden_size), self.dtype)
        angles = np.zeros((len(rows), length, len(self._section_of)), np.float32)
        write = np.repeat(self._zero_cell + 1 + np.arange(len(rows))[:, None], length, axis=1)
        visible = np.minimum(totals[:, None] - new + 1 + np.arange(length), totals[:, None])
        for index, row in enumerate(rows):
            x[index, :new], write[index, :new] = row.embeddings, row.cells[-new:]
            angles[index, :new] = row.positions[self._section_of].T
            if row.bidirectional:
                visible[index] = len(row.cells)
        angles = (angles * self.architecture.frequencies).astype(np.float64)
        hidden = (
            np.arange(read.shape[1]) >= np.repeat(visible, self._group, axis=1)[:, None, :, None]
        )
        keys, values = (
            read[:, None] + starts[:, None] for starts in np.split(self._head_starts, 2)
        )
        return self._run(
            {
                "x": x,
                "cos": self._for_each_vector(np.cos(angles), 1),
                "sin": self._for_each_vector(np.sin(angles), 0),
                "write": (write[..., None] + self._head_starts).reshape(1, -1, 1),
                "keys": keys,
                "values": values,
                "mask": np.where(hidden, *np.array([-np.inf, 0], self.dtype)),
                "last": np.arange(len(rows)) * length + new - 1,
                **_layout(len(rows), length, self.architecture.num_kv_heads, self._group),
            }
        )

    def read(self, tables: Sequence[Array]) -> dict[str, Any]:
        """What these sequences' cells hold, for another model to attend to.

        `cells` is float32[rows, layers, key heads then value heads, width, head], on the device,
        and `lengths` is how much of each row's width isn't padding.
        """
        read, lengths = self._padded(tables)
        rows = read[:, None, None] + self._head_starts[:, None]
        held = self._reader.run({"rows": rows, **self._pools}, [], {"cells": None})
        return held | {"lengths": lengths}

    def _padded(self, tables: Sequence[Array]) -> tuple[Array, Array]:
        lengths = np.array([len(table) for table in tables])
        width = -(-lengths.max() // _WIDTH_STEP) * _WIDTH_STEP
        read = np.full((len(tables), width), self._zero_cell)
        for row, table in zip(read, tables, strict=True):
            row[: len(table)] = table
        return read, lengths

    def _for_each_vector(self, rotated: Array, unrotated: int) -> Array:
        heads, kv = self.architecture.num_heads, self.architecture.num_kv_heads
        spread = np.full(
            (*rotated.shape[:2], heads + 2 * kv, rotated.shape[2]), unrotated, self.dtype
        )
        spread[:, :, : heads + kv] = rotated[:, :, None]
        return spread.reshape(1, -1, rotated.shape[2])


@functools.lru_cache(32)
def _layout(rows: int, length: int, kv: int, group: int) -> dict[str, Array]:
    """The graph's index inputs. The query heads that share a KV head are laid out as extra
    positions of it, so that grouped-query attention repeats no key.
    """
    vectors = np.arange(rows * length * kv * (group + 2)).reshape(rows, length, -1)
    queries = vectors[..., : kv * group].reshape(rows, length, kv, group).swapaxes(1, 2)
    row, position, head = np.indices((rows, length, kv * group), np.int64)
    return {
        "queries": np.stack([0 * queries, queries], -1).reshape(rows, kv, -1, 2),
        "fresh": vectors[..., kv * group :].flatten(),
        "gathered": np.stack([row, head // group, position * group + head % group], -1),
    }


def cell_bytes(architecture: Architecture, precision: Precision) -> int:
    values = 2 * architecture.num_layers * architecture.num_kv_heads * architecture.head_size
    return values * (2 if precision == "float16" else 4)
