"""Protobuf's length-delimited fields, written and read without copying what they hold."""

from collections.abc import Sequence
from typing import TypeAlias

Buffer: TypeAlias = bytes | memoryview

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class UnusualError(Exception):
    """The bytes are malformed, or oddly written, or not worth reading here. Protobuf can judge."""


def field(number: int, parts: Sequence[Buffer]) -> list[Buffer]:
    """The parts of a field, whose number is below 16, that holds these parts."""
    return [bytes([number << 3 | _DELIMITED]) + varint(sum(map(len, parts))), *parts]


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


class Reader:
    def __init__(self, *, max_fields: int) -> None:
        """It gives up after this many in all, since Python reads each far slower than protobuf."""
        self._fields_left = max_fields

    def split(self, message: memoryview, *numbers: int) -> tuple[bytes, list[list[memoryview]]]:
        """The message without these fields, and what each held, in order. Raises UnusualError."""
        found: dict[int, list[memoryview]] = {number: [] for number in numbers}
        rest: list[memoryview] = []
        end = 0
        while (start := end) < len(message):
            self._fields_left -= 1
            tag, content = _varint(message, start, max_bytes=4)
            number, kind = tag >> 3, tag & 7
            if kind == _DELIMITED:
                size, content = _varint(message, content, max_bytes=5)
                end = content + size
            elif kind == _VARINT:
                _, end = _varint(message, content, max_bytes=10)
            elif kind in _FIXED_SIZES:
                end = content + _FIXED_SIZES[kind]
            else:
                raise UnusualError
            if end > len(message) or self._fields_left < 0:
                raise UnusualError
            if kind == _DELIMITED and number in found:
                found[number].append(message[content:end])
            else:
                rest.append(message[start:end])
        return b"".join(rest), [*found.values()]


def _varint(data: memoryview, start: int, *, max_bytes: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + max_bytes]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise UnusualError
