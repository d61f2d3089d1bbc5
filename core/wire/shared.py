"""Memory that a client and a server on one Linux machine share, for large observations.

The client writes a request's arrays there, and the model reads them in place: the only copy.
"""

import functools
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..host.parallel import run_all
from ..specs import Array

MIN_REQUEST_BYTES = 2**16
"""Below this, the socket's copies cost less than the bookkeeping."""
_ALIGNMENT = 64
_PIECE_BYTES = 2**21
"""Worth waking a thread for. One core alone can't copy as fast as memory allows."""


class SharedMemory:
    """It holds one message's arrays at a time, in order. Pages cost nothing until they are used."""

    def __init__(self, descriptor: int, *, writable: bool) -> None:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._bytes = np.frombuffer(mmap.mmap(descriptor, 0, access=access), np.uint8)
        self._used = 0

    def rewind(self) -> None:
        self._used = 0

    def write(self, values: Array) -> int | None:
        """The offset of its copy, or None if there is no room."""
        offset = -(-self._used // _ALIGNMENT) * _ALIGNMENT
        if offset + values.nbytes > len(self._bytes):
            return None
        copy = self.view(offset, values.dtype, values.shape)
        if values.nbytes < 2 * _PIECE_BYTES:
            copy[...] = values
        else:
            count = min(len(values), values.nbytes // _PIECE_BYTES)
            pieces = zip(np.array_split(copy, count), np.array_split(values, count), strict=True)
            run_all([functools.partial(np.copyto, *piece) for piece in pieces])
        return offset

    def view(self, offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        """Raises ValueError unless it follows the last, so that no byte counts twice."""
        end = offset + math.prod(shape) * dtype.itemsize
        if offset < self._used or offset % _ALIGNMENT or end > len(self._bytes):
            raise ValueError
        self._used = end
        return self._bytes[offset:end].view(dtype).reshape(shape)


def create(num_bytes: int) -> int:
    """The descriptor of new memory. It is sealed, since to read past a cut kills the reader."""
    import fcntl

    descriptor = os.memfd_create("motorpool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, num_bytes)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
