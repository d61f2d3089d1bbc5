"""Loads a graph on a device, and checks the device's results against the CPU's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...core.errors import PolicyError
from ...core.specs import Array, describe
from .devices import CPU, Device, pass_threads
from .proof import difference
from .session import Session

FLOAT16_TOLERANCE = 5e-2


def load(
    model: onnx.ModelProto, device: Device, *, untrusted: Collection[str] = (), **options: Any
) -> Session:
    """`untrusted` names the inputs whose values a client decides. The options are Session's."""
    if device is CPU:
        return Session(model.SerializeToString(), CPU, **options)
    from .device_session import DeviceSession

    return DeviceSession(model, device, untrusted=untrusted, **options)


def check_agreement(
    device: Device, what: str, got: Array, expected: Array, *, float16: bool = False
) -> float:
    """The difference from the CPU's result, as a share of its size. Raises PolicyError."""
    tolerance = FLOAT16_TOLERANCE if float16 else device.tolerance
    if got.size != expected.size:
        found = f"is {describe(got.dtype, got.shape)}, not {list(expected.shape)} as on the CPU"
    elif (share := difference(got, expected)) <= tolerance:
        return share
    elif np.isfinite(share):
        found = f"differs from the CPU's by {share:.2g} of its size, where {tolerance:g} is allowed"
    else:
        found = "has other whole numbers, NaNs or infinities than on the CPU"
    way_out = "Run it without +fp16" if float16 else "--device cpu serves it"
    raise PolicyError(f"{device} disagrees with the CPU: {what} {found}. {way_out}")


@dataclass(frozen=True)
class Placement:
    """Where a model's graphs run, and how far each comparison found them from the CPU's results."""

    device: Device
    sessions: Sequence[Session] = ()
    differences: Sequence[float] = ()

    def __add__(self, other: "Placement") -> "Placement":
        sessions = [*self.sessions, *other.sessions]
        return Placement(self.device, sessions, [*self.differences, *other.differences])

    def findings(self) -> dict[str, Any]:
        """For `inspect` and the log."""
        if self.device is CPU:
            return {"device": CPU.name, "threads": pass_threads()}
        return {
            "device": self.device.name,
            "threads": 1,
            "card": self.device.card,
            "difference_from_cpu": max(self.differences, default=None),
            "cpu_nodes": [node for session in self.sessions for node in session.cpu_nodes],
        }
