"""Gymnasium spaces as specs, and the values in them as flat, named leaves."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..core.errors import InvalidInputError
from ..core.nesting import branches, flatten, nest
from ..core.specs import BYTES, UNNAMED, Array, Spaces, Specs, Tensors, TensorSpec


def to_specs(space: Any) -> Specs | None:
    """From a Gymnasium space, a TensorSpec, or dicts of either.

    Leaves that can't be tensors, such as graphs, are left out: a model that needs one is refused.
    """
    if space is None:
        return None
    specs = {key: _leaf_spec(leaf) for key, leaf in flatten(_tree(space)).items()}
    return {key: spec for key, spec in specs.items() if spec is not None}


def to_spaces(observation_space: Any, action_space: Any) -> Spaces:
    """Raises InvalidInputError for an action that has a part which no tensor can be."""
    actions = to_specs(action_space)
    for key, leaf in flatten(_tree(action_space)).items():
        if actions is not None and key not in actions:
            raise InvalidInputError(f"the env's actions must be numbers of a fixed shape: {leaf}")
    return Spaces(to_specs(observation_space), actions)


def assembler(space: Any) -> Callable[[Tensors], Any]:
    """From leaves to a value in this space's structure and types. With none, to nested dicts."""
    if (specs := to_specs(space)) is None:
        return nest
    if [*specs] == [UNNAMED]:
        dtype = specs[UNNAMED].dtype
        return lambda leaves: _typed(leaves[UNNAMED], dtype)
    tree = _tree(space)
    return lambda leaves: assemble(tree, in_types(leaves, specs))


def in_types(actions: Tensors, specs: Specs) -> Tensors:
    """A server sends the model's types, having checked that the values fit the env's."""
    return {key: _typed(values, specs[key].dtype) for key, values in actions.items()}


def _typed(values: Array, dtype: np.dtype[Any]) -> Array:
    return values if values.dtype == dtype else values.astype(dtype)


def assemble(space: Any, leaves: Mapping[str, Any], key: str = UNNAMED) -> Any:
    """A value of the space, from its leaves by key."""
    tree = _tree(space)
    if not isinstance(tree, dict | tuple):
        return leaves[key]
    values = {name: assemble(branch, leaves, path) for name, path, branch in branches(tree, key)}
    return values if isinstance(tree, dict) else tuple(values.values())


def _tree(space: Any) -> Any:
    """Dict and Tuple spaces as plain dicts and tuples."""
    if isinstance(space, Mapping):
        return {key: _tree(item) for key, item in space.items()}
    if isinstance(space, tuple) or _is(space, "Tuple"):
        return tuple(map(_tree, space))
    return space


def _is(space: Any, kind: str) -> bool:
    # By name, so that the client needn't import Gymnasium.
    return any(base.__name__ == kind for base in type(space).__mro__)


def _leaf_spec(space: Any) -> TensorSpec | None:
    if isinstance(space, TensorSpec):
        bounds = space.bounds and (np.asarray(space.bounds[0]), np.asarray(space.bounds[1]))
        return TensorSpec(tuple(space.shape), np.dtype(space.dtype), bounds)
    if _is(space, "Box"):
        bounds = (space.low, space.high)
    elif _is(space, "Discrete") or _is(space, "MultiDiscrete"):
        count, start = space.n if _is(space, "Discrete") else space.nvec, getattr(space, "start", 0)
        bounds = (np.asarray(start), np.asarray(start + count - 1))
    elif _is(space, "MultiBinary"):
        bounds = (np.array(0), np.array(1))
    elif _is(space, "Space"):
        return TensorSpec((), BYTES) if _is(space, "Text") else None
    else:
        raise InvalidInputError(f"expected a Gymnasium space or a TensorSpec, got {space!r}")
    return TensorSpec(tuple(space.shape), np.dtype(space.dtype), bounds)
