"""What gRPC adds to an HTTP/2 stream: messages with a length before each, a timeout, and a status.

The reference is PROTOCOL-HTTP2.md, in gRPC's repository.
"""

import base64
import enum
import math
import re
import struct
import zlib
from dataclasses import dataclass
from urllib.parse import quote

import numpy as np

from ..errors import ErrorKind, InvalidInputError, MotorpoolError, TooLargeError, kind_of
from . import codec
from .fields import Buffer

PREFIX = struct.Struct(">BI")
"""Before each message: whether it is compressed, and its length."""
CONTENT_TYPE = (b"content-type", b"application/grpc")
ENCODINGS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
"""zlib's `wbits` for each compression that a message may have."""
ERROR_KEY = codec.ERROR_METADATA_KEY.encode()

_LARGE_BYTES = 2**16
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


class Status(enum.IntEnum):
    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


STATUS = {
    ErrorKind.INVALID_INPUT: Status.INVALID_ARGUMENT,
    ErrorKind.UNSUPPORTED: Status.INVALID_ARGUMENT,
    ErrorKind.UNKNOWN_MODEL: Status.NOT_FOUND,
    ErrorKind.EPISODE_LOST: Status.FAILED_PRECONDITION,
    ErrorKind.ROUTE_LOST: Status.FAILED_PRECONDITION,
    ErrorKind.UNAUTHENTICATED: Status.UNAUTHENTICATED,
    ErrorKind.TOO_LARGE: Status.RESOURCE_EXHAUSTED,
    ErrorKind.OVERLOADED: Status.UNAVAILABLE,
    ErrorKind.DEADLINE_EXCEEDED: Status.DEADLINE_EXCEEDED,
    ErrorKind.BROKEN_REPLY: Status.INTERNAL,
    ErrorKind.BACKEND_FAILED: Status.INTERNAL,
}


class FramingError(InvalidInputError):
    """The call breaks gRPC's own rules, which name the status for it."""

    def __init__(self, message: str, status: Status = Status.INTERNAL) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Compressed:
    data: Buffer


class MessageReader:
    """Cuts a stream's bytes into messages. Its memory follows what came, not what was promised."""

    def __init__(self, *, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._large: memoryview | None = None
        self._filled = self._compressed = 0
        self.expected_bytes = 0
        """The size of the message that is on its way, if one is."""

    def __bool__(self) -> bool:
        """Whether it holds any bytes."""
        return bool(self._buffer or self.expected_bytes)

    def hold(self, data: bytes) -> None:
        """Takes bytes for a later `read`. No message may be on its way."""
        self._buffer += data

    def read(self, data: bytes = b"") -> Buffer | Compressed | None:
        """Takes more bytes, and gives the next message if it is whole. Raises MotorpoolError."""
        if self._large is not None:
            return self._fill(self._large, data)
        size = len(data) - PREFIX.size
        if not self._buffer and 0 <= size <= self._max_bytes:  # noqa: SIM102
            if PREFIX.unpack_from(data) == (0, size):
                return data[PREFIX.size :]
        self._buffer += data
        if len(self._buffer) < PREFIX.size:
            return None
        self._compressed, size = PREFIX.unpack_from(self._buffer)
        if self._compressed > 1:
            raise FramingError("a gRPC message starts with a byte that is 0 or 1")
        if size > self._max_bytes:
            raise too_large(f"{size:,} bytes", self._max_bytes)
        self.expected_bytes, end = size, PREFIX.size + size
        if len(self._buffer) >= end:
            message = bytes(self._buffer[PREFIX.size : end])
            del self._buffer[:end]
            return self._whole(message)
        if size >= _LARGE_BYTES:
            # Unlike a bytearray, this isn't touched until it is filled, and gets huge pages.
            self._large, self._filled = np.empty(size, np.uint8).data, 0
            begun, self._buffer = self._buffer[PREFIX.size :], bytearray()
            self._fill(self._large, begun)
        return None

    def _fill(self, message: memoryview, data: bytes | bytearray) -> Buffer | Compressed | None:
        start, stop = self._filled, self._filled + len(data)
        if stop < len(message):
            message[start:stop], self._filled = data, stop
            return None
        message[start:] = data[: len(message) - start]
        self._buffer += data[len(message) - start :]
        self._large = None
        return self._whole(message.toreadonly())

    def _whole(self, message: Buffer) -> Buffer | Compressed:
        self.expected_bytes = 0
        return Compressed(message) if self._compressed else message


def framed(message: bytes) -> bytes:
    return PREFIX.pack(0, len(message)) + message


def decompress(message: Compressed, encoding: bytes, *, max_bytes: int) -> bytes:
    if encoding == b"identity":
        raise FramingError("a message is marked as compressed, but the call has no grpc-encoding")
    if encoding not in ENCODINGS:
        raise FramingError(
            f"a message can be compressed with gzip or deflate, not {encoding[:40]!r}",
            Status.UNIMPLEMENTED,
        )
    stream = zlib.decompressobj(ENCODINGS[encoding])
    try:
        data = stream.decompress(message.data, max_bytes + 1)
    except zlib.error as error:
        raise FramingError(f"a message can't be decompressed: {error}") from None
    if len(data) > max_bytes:
        raise too_large("more once decompressed", max_bytes)
    if not stream.eof or stream.unused_data:
        raise FramingError("a compressed message is cut short, or has bytes after its end")
    return data


def too_large(size: str, max_bytes: int) -> TooLargeError:
    return TooLargeError(f"max-message-bytes is {max_bytes:,}, but a message has {size}")


def parse_timeout(value: bytes) -> float:
    """In seconds, from the header grpc-timeout."""
    if not re.fullmatch(rb"[0-9]{1,8}[HMSmun]", value):
        raise FramingError(f"grpc-timeout can't be {value[:40]!r}")
    return int(value[:-1]) * _UNITS_S[value[-1:]]


def format_timeout(timeout_s: float) -> bytes:
    millis = max(math.ceil(timeout_s * 1000), 1)
    return b"%dm" % millis if millis < 10**8 else b"%dS" % math.ceil(timeout_s)


def status_of(error: MotorpoolError) -> Status:
    return error.status if isinstance(error, FramingError) else STATUS[kind_of(error)]


def trailers(error: MotorpoolError | None) -> list[tuple[bytes, bytes]]:
    """How a call ends: with this error, or well."""
    if error is None:
        return [(b"grpc-status", b"0")]
    encoded = codec.encode_error(error)
    return [
        (b"grpc-status", b"%d" % status_of(error)),
        (b"grpc-message", quote(encoded.message.strip(), safe=" '\"(),:;=[]/").encode()),
        (ERROR_KEY, base64.b64encode(encoded.SerializeToString()).rstrip(b"=")),
    ]
