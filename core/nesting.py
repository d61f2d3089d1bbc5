"""Between the nested values that envs use and the flat, named tensors that models use."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .errors import InvalidInputError, listed
from .specs import BYTES, UNNAMED, Array, ModelSpec, Tensors

_UNREAD = np.empty(0)
_PLAIN = frozenset({np.ndarray, str, bytes, list, float, int})
"""Leaves that are known by their type, since to ask whether one is a Mapping is slow."""


def branches(tree: Any, prefix: str) -> Iterator[tuple[Any, str, Any]]:
    """The name, joined key and value of each item of a dict or tuple."""
    for name, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield name, f"{prefix}/{name}" if prefix else str(name), item


def flatten(value: Any, prefix: str = UNNAMED, *, leaves: Container[str] = ()) -> dict[str, Any]:
    """The leaves of nested dicts and tuples, under keys joined with "/". A bare value is UNNAMED.

    A tuple at one of the keys in `leaves` is itself a leaf, such as a command of three numbers.
    """
    if type(value) is dict and not prefix and all(map(_is_plain_leaf, value.items())):
        return dict(value)
    if type(value) in _PLAIN or not (
        isinstance(value, Mapping) or (isinstance(value, tuple) and prefix not in leaves)
    ):
        return {prefix: value}
    found: dict[str, Any] = {}
    for _, key, item in branches(value, prefix):
        found |= flatten(item, key, leaves=leaves)
    return found


def _is_plain_leaf(item: tuple[Any, Any]) -> bool:
    return type(item[0]) is str and type(item[1]) in _PLAIN


def nest(leaves: Mapping[str, Any]) -> Any:
    """Undoes `flatten`."""
    if UNNAMED in leaves:
        return leaves[UNNAMED]
    root: dict[str, Any] = {}
    for key, leaf in leaves.items():
        *parents, name = key.split("/")
        branch = root
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = leaf
    return root


def parse_renames(pairs: Sequence[str]) -> dict[str, str]:
    names = dict(pair.split("=") for pair in pairs if pair.count("=") == 1)
    if len(names) < len(pairs) or "" in names.values():
        raise InvalidInputError(f"--rename takes OLD=NEW, each OLD once, not {' '.join(pairs)!r}")
    return names


def renamed(leaves: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    result = {names.get(key, key): value for key, value in leaves.items()}
    if len(result) < len(leaves):
        raise InvalidInputError(f"once renamed, two of the keys {listed(leaves)} are the same")
    return result


def to_tensors(observation: Any, spec: ModelSpec, *, add_row_axis: bool) -> Tensors:
    """An observation, or a batch of them, as arrays. Only the keys that are read are converted."""
    if type(observation) is np.ndarray and observation.dtype.kind in "biuf":
        return {UNNAMED: observation[None] if add_row_axis else observation}
    read = spec.observations
    if type(observation) is dict and read is not None and observation.keys() == read.keys():
        return {k: to_array(k, v, add_row_axis=add_row_axis) for k, v in observation.items()}
    # A bare tuple is one vector, unless the model reads its items by position.
    whole = isinstance(observation, tuple) and spec.sole_key and not spec.sole_key[0].isdigit()
    leaves = flatten(observation, leaves=[UNNAMED] if whole else read or ())
    return leaves_to_tensors(leaves, spec, add_row_axis=add_row_axis)


def leaves_to_tensors(leaves: Mapping[str, Any], spec: ModelSpec, *, add_row_axis: bool) -> Tensors:
    read = spec.observations
    tensors: dict[str, Array] = {}
    for key, value in leaves.items():
        if read is None or key in read or key == UNNAMED:
            tensors[key] = to_array(key, value, add_row_axis=add_row_axis)
        else:
            tensors[key] = _UNREAD  # Its name alone goes in the message if a key is missing.
    return tensors


def to_array(key: str, value: Any, *, add_row_axis: bool = False) -> Array:
    """Numbers as NumPy reads them; text and files as one byte string a row."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value[None] if add_row_axis else value
    items = [value] if add_row_axis else value
    if isinstance(items, np.ndarray) and items.dtype.kind in "OSU":
        items = items.tolist()
    if isinstance(items, list | tuple) and all(isinstance(item, str | bytes) for item in items):
        # Not as NumPy strings, which drop the trailing zeros of a file.
        return np.array(
            [i.encode(errors="replace") if isinstance(i, str) else i for i in items], BYTES
        )
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        paired = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)
        why = "it looks like the (observation, info) that reset returns" if paired else error
        raise InvalidInputError(f"observation {key!r} isn't an array: {why}") from None
    return values[None] if add_row_axis else values
