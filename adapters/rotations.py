"""Conversions between the ways that robots and policies write a rotation."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from ..core.errors import InvalidInputError, listed
from ..core.specs import Array


@dataclass(frozen=True)
class Format:
    size: int
    read: Callable[[Array], Rotation] | None
    write: Callable[[Rotation], Array]


def _unit(vectors: Array) -> Array:
    lengths = np.sqrt(np.add.reduce(vectors * vectors, -1, keepdims=True))
    if np.count_nonzero((lengths > 1e-12) & (lengths < np.inf)) < len(lengths):
        raise InvalidInputError("a quaternion or a 6D rotation is zero, infinite or degenerate")
    return vectors / lengths


def _orthonormal(six: Array, axis: int) -> Rotation:
    first = _unit(six[:, :3])
    second = _unit(six[:, 3:] - first * (first * six[:, 3:]).sum(axis=1, keepdims=True))
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis=axis))


def _unwrapped_axis_angle(rotation: Rotation) -> Array:
    """Axis-angle up to 2 pi, keeping the quaternion's sign, so it is continuous at a half turn."""
    quaternion = rotation.as_quat()
    sine = np.linalg.norm(quaternion[:, :3], axis=1, keepdims=True)
    return quaternion[:, :3] * (2 * np.arctan2(sine, quaternion[:, 3:]) / np.maximum(sine, 1e-300))


def _gravity(xyzw: Array) -> Array:
    """Legged robots need it at every step, and SciPy's checks would cost half of their adapters."""
    x, y, z, w = _unit(xyzw).T
    return np.array([w * y - x * z, -(w * x + y * z), x * x + y * y - 0.5]).T * 2


_FORMATS = {
    "quat_xyzw": Format(4, lambda q: Rotation.from_quat(_unit(q)), lambda r: r.as_quat(True)),
    "quat_wxyz": Format(
        4,
        lambda q: Rotation.from_quat(_unit(q), scalar_first=True),
        lambda r: r.as_quat(True, scalar_first=True),
    ),
    "axis_angle": Format(3, Rotation.from_rotvec, Rotation.as_rotvec),
    "axis_angle_unwrapped": Format(3, Rotation.from_rotvec, _unwrapped_axis_angle),
    "matrix": Format(
        9,
        lambda m: _orthonormal(m[:, :6], axis=1),
        lambda r: r.as_matrix().reshape(-1, 9),
    ),
    "6d_rows": Format(
        6,
        lambda six: _orthonormal(six, axis=1),
        lambda r: r.as_matrix()[:, :2].reshape(-1, 6),
    ),
    "6d_columns": Format(
        6,
        lambda six: _orthonormal(six, axis=2),
        lambda r: r.as_matrix().transpose(0, 2, 1)[:, :2].reshape(-1, 6),
    ),
    "gravity": Format(3, None, lambda r: -r.as_matrix()[:, 2]),
}


def _find(name: str) -> Format:
    if name in _FORMATS:
        return _FORMATS[name]
    if re.fullmatch(r"euler_(?!.?(.)\1)([xyz]{3}|[XYZ]{3})", name):
        axes = name.removeprefix("euler_")
        return Format(3, lambda a: Rotation.from_euler(axes, a), lambda r: r.as_euler(axes))
    choices = listed([*_FORMATS, "euler_xyz", "euler_XYZ"])
    raise ValueError(f"unknown format {name!r}. It is one of {choices}, or another Euler order")


def converter(source: str, target: str) -> tuple[int, int, Callable[[Array], Array]]:
    """The sizes before and after, and a function over [n, size]. Raises ValueError for a name."""
    before, after = _find(source), _find(target)
    read = before.read
    if read is None:
        raise ValueError(f"{source!r} has lost the heading, so it can't be converted from")
    if source.startswith("quat") and target.startswith("quat"):
        # Only the order changes: a policy can tell q from -q.
        order = [source[-4:].index(axis) for axis in target[-4:]]
        return 4, 4, lambda quaternions: quaternions[:, order]
    if source.startswith("quat") and target == "gravity":
        order = np.array([source[-4:].index(axis) for axis in "xyzw"])
        return 4, 3, lambda quaternions: _gravity(quaternions.take(order, 1).astype(np.float64))
    return before.size, after.size, lambda values: after.write(read(values.astype(np.float64)))
