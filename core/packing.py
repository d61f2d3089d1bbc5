"""Arrays in msgpack, as openpi's and vla-eval's wires have them. One marks them with binary keys,
and the other with text keys.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from .errors import InvalidInputError, MotorpoolError, TooLargeError

MAX_LIST_ITEMS = 4096
MAX_ITEMS = 2**18
"""In all of one message's lists and maps. An item can take one byte, and a hundred once decoded."""


@dataclass(frozen=True)
class ImageFile:
    """An array that vla-eval's client sent as a JPEG or PNG file."""

    data: bytes


def unpack(data: bytes) -> dict[Any, Any]:
    """A map, whose arrays are read-only. Raises InvalidInputError or TooLargeError."""
    hooks = {"object_hook": _revive} if len(data) <= MAX_ITEMS else _counting_hooks()
    try:
        message = msgpack.unpackb(
            data, max_array_len=MAX_LIST_ITEMS, max_map_len=MAX_LIST_ITEMS, max_ext_len=0, **hooks
        )
    except MotorpoolError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        if "exceeds max_array_len" in str(error) or "exceeds max_map_len" in str(error):
            raise TooLargeError(
                f"a list or map may have {MAX_LIST_ITEMS:,} items; send more as an array"
            ) from None
        raise InvalidInputError(f"the message can't be decoded: {error!r:.200}") from None
    if type(message) is not dict:
        raise InvalidInputError("expected a message that is a msgpack map")
    return message


def pack_openpi(message: Any) -> bytes:
    return _PACKERS.openpi(message)


def pack_vla_eval(message: Any) -> bytes:
    return _PACKERS.vla_eval(message)


def _openpi_array(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    data, dtype = value.tobytes(), value.dtype.str
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": value.shape}


def _vla_eval_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    data, dtype = value.tobytes(), value.dtype.str
    return {"__ndarray__": True, "data": data, "dtype": dtype, "shape": value.shape}


class _Packers(threading.local):
    def __init__(self) -> None:
        self.openpi, self.vla_eval = (
            msgpack.Packer(default=encode).pack for encode in (_openpi_array, _vla_eval_array)
        )


_PACKERS = _Packers()


def _revive(item: dict[Any, Any]) -> Any:
    if b"__ndarray__" in item:
        return np.frombuffer(item[b"data"], _dtype(item[b"dtype"])).reshape(item[b"shape"])
    if "__ndarray__" in item or ("__image__" in item and item["format"] == "raw"):
        return np.frombuffer(item["data"], _dtype(item["dtype"])).reshape(item["shape"])
    if "__image__" in item and type(item["data"]) is bytes:
        return ImageFile(item["data"])
    if b"__npgeneric__" in item:
        dtype, value = _dtype(item[b"dtype"]), item[b"data"]
        return value if dtype.kind in "SU" else dtype.type(value)
    return item


@functools.lru_cache(64)
def _dtype(name: Any) -> np.dtype[Any]:
    if type(name) is not str or len(name) > 16 or (dtype := np.dtype(name)).kind not in "biufSU":
        raise InvalidInputError(f"an array must hold numbers or text, not {name!r:.40}")
    return dtype


def _counting_hooks() -> dict[str, Any]:
    left = MAX_ITEMS

    def counted(container: Any) -> Any:
        nonlocal left
        if (left := left - len(container) - 1) < 0:
            raise TooLargeError(f"a message may have {MAX_ITEMS:,} items outside its arrays")
        return container

    return {"list_hook": counted, "object_hook": lambda item: _revive(counted(item))}
