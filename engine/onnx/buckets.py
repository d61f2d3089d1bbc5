"""Pads batches to a few sizes, where each new size costs a cuDNN plan or a captured graph."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx

from ...core.specs import Array
from . import cuda
from .devices import Device
from .graph import walk

_MAX_BUCKETS = 8
"""ONNX Runtime keeps cuDNN's plans for this many shapes, and then builds them anew."""
_PLANNED_OPS = ("Conv", "ConvTranspose")


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...] = ()
    """In increasing order. With none, a batch runs at its own size."""

    @classmethod
    def up_to(cls, max_rows: int) -> Self:
        """Powers of two. If they are too many, the small ones are thinned: a GPU takes as long over
        4 rows as over 2.
        """
        sizes = [min(2**power, max_rows) for power in range((max_rows - 1).bit_length() + 1)]
        for index in range(1, len(sizes) - _MAX_BUCKETS + 1):
            del sizes[index]
        return cls(tuple(sizes))

    @classmethod
    def for_cudnn(cls, device: Device, max_rows: int, nodes: Iterable[onnx.NodeProto]) -> Self:
        """Buckets if cuDNN would plan one of these nodes anew for each shape. Otherwise empty."""
        planned = device.name == cuda.NAME and any(n.op_type in _PLANNED_OPS for n in walk(nodes))
        return cls.up_to(max_rows) if planned else cls()

    def size(self, num_rows: int) -> int:
        """What a batch of so many rows is padded to."""
        return self.sizes[bisect_left(self.sizes, num_rows)] if self.sizes else num_rows

    def pad(self, rows: Array) -> Array:
        """Contiguous, with the last row repeated."""
        if not (lacking := self.size(len(rows)) - len(rows)):
            return np.ascontiguousarray(rows)
        return np.concatenate([rows, rows[-1:].repeat(lacking, 0)])
