"""Predict messages of numbers, read and written without protobuf.

A robot's messages differ from step to step only in the values that they carry. So protobuf writes
one such message twice, with different values, and the bytes that both have are the template. A
message that has exactly those bytes parses the same way, and any other is left to `codec`.
"""

import functools
import itertools
import math
import struct
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..columns import MAX_BYTES, Layout
from ..rows import Prediction, Timing, Usage
from ..specs import Tensors
from . import codec
from .fields import varint

_Actions: TypeAlias = tuple[tuple[str, np.dtype[Any], tuple[int, ...]], ...]


class Template:
    def __init__(self, first: bytes, second: bytes, doubles: Container[int] = ()) -> None:
        """Each run of bytes in which the two differ is a blank. Some blanks hold `doubles`."""
        differ = np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8)
        edges = np.flatnonzero(np.diff(differ, prepend=False, append=False)).tolist()
        self._parts: list[Any] = [
            first[start:stop] for start, stop in itertools.pairwise([0, *edges, len(first)])
        ]
        self._fixed, self._size = tuple(self._parts[::2]), len(first)
        formats = [
            "d" if place % 2 and place // 2 in doubles else f"{len(part)}s"
            for place, part in enumerate(self._parts)
        ]
        self._struct = struct.Struct("<" + "".join(formats))
        self._parts[1::2] = [b""] * (len(formats) // 2)

    def read(self, data: bytes | memoryview) -> tuple[Any, ...] | None:
        """What is in each blank, or None for a message of another form."""
        if len(data) == self._size and (parts := self._struct.unpack(data))[::2] == self._fixed:
            return parts[1::2]
        return None

    def write(self, values: Sequence[Any]) -> bytes:
        parts = self._parts.copy()
        parts[1::2] = values
        return self._struct.pack(*parts)


class RequestTemplate(Template):
    """Of a PredictStreamRequest with one request. Its blanks are the route's id, then columns."""

    def __init__(self, layout: Layout, route_id_bytes: int, timeout_ms: int) -> None:
        def filled(fill: int) -> bytes:
            request = layout.merge([[bytes([fill]) * size for size in layout.sizes]])
            route_id = chr(fill) * route_id_bytes
            return b"".join(codec.encode_stream_message(route_id, [request], timeout_ms, None))

        super().__init__(filled(1), filled(2))
        self.layout, self.timeout_s = layout, timeout_ms / 1000 or None


request_template = functools.lru_cache(maxsize=256)(RequestTemplate)


class ReplyTemplate(Template):
    """Of a PredictStreamResponse with one prediction and no fault. Its blanks are each action, the
    three times, and the batch's rows as a varint.
    """

    def __init__(self, actions: _Actions, usage: Usage, version: str, varint_bytes: int) -> None:
        self._actions, self._usage, self._version = actions, usage, version
        self.sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in actions]

        def filled(fill: int) -> bytes:
            tensors = {
                key: np.ndarray(shape, dtype, bytes([fill]) * size)
                for (key, dtype, shape), size in zip(actions, self.sizes, strict=True)
            }
            batch_rows = sum(fill << 7 * place for place in range(varint_bytes))
            (seconds,) = struct.unpack("d", bytes([fill]) * 8)
            timing = Timing(seconds, seconds, seconds, batch_rows)
            return codec.encode_results([Prediction(tensors, (), timing, usage, [version])])

        super().__init__(filled(1), filled(2), range(len(actions), len(actions) + 3))

    def prediction(self, data: bytes | memoryview) -> Prediction | None:
        if (blanks := self.read(data)) is None or (batch_rows := _from_varint(blanks[-1])) is None:
            return None
        actions = {
            key: np.ndarray(shape, dtype, content)
            for (key, dtype, shape), content in zip(self._actions, blanks, strict=False)
        }
        timing = Timing(blanks[-4], blanks[-3], blanks[-2], batch_rows)
        return Prediction(actions, (), timing, self._usage, [self._version])


def reply_template(
    actions: Tensors, usage: Usage, version: str, batch_rows: int
) -> ReplyTemplate | None:
    """For replies with `usage.rows` rows of such actions. None if they are large, or count text."""
    if usage.input_tokens or usage.output_tokens:
        return None
    shapes = [(key, v.dtype, (usage.rows, *v.shape[1:])) for key, v in actions.items()]
    return _reply_template(tuple(shapes), usage, version, len(varint(batch_rows)))


@functools.lru_cache(maxsize=256)
def _reply_template(
    actions: _Actions, usage: Usage, version: str, varint_bytes: int
) -> ReplyTemplate | None:
    sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in actions]
    numeric = all(dtype in codec.DTYPE_CODES and not dtype.hasobject for _, dtype, _ in actions)
    if not (numeric and all(sizes) and sum(sizes) <= MAX_BYTES and varint_bytes < 5):
        return None
    return ReplyTemplate(actions, usage, version, varint_bytes)


@functools.lru_cache(maxsize=4096)
def _from_varint(data: bytes) -> int | None:
    value = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data))
    return value if varint(value) == data else None
