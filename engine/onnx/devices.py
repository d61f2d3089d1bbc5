"""Where a graph can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnxruntime as ort

from ...core.host.machine import usable_cpus
from ...core.specs import Array
from ..device_lock import DEVICE_LOCK

_MAX_THREADS = 16

# ONNX Runtime writes its warnings straight to standard error, which would spoil a JSON log.
ort.set_default_logger_severity(3)


@dataclass(frozen=True, kw_only=True, eq=False)
class Device:
    name: str
    """As in --device, and as ONNX Runtime names its memory."""
    providers: Mapping[str, Mapping[str, str]]
    """ONNX Runtime's execution providers, in order of preference, and the settings of each."""
    tolerance: float
    """How far a batched output may be from the CPU's at batch 1, as a share of its size."""
    card: str | None = None
    plugin: Any = None
    """The OrtEpDevice of a provider that isn't built into ONNX Runtime."""
    capture_settings: Mapping[str, str] = field(default_factory=dict[str, str])
    """The provider settings that turn graph capture on."""
    has_float16: bool = True
    is_software: bool = False

    def __str__(self) -> str:
        return self.name if self.card is None else f"{self.name} ({self.card})"

    def upload(self, values: Array) -> Any:
        """An OrtValue with a copy of the array. On the CPU it is the array itself."""
        with DEVICE_LOCK.shared():
            value = ort.OrtValue.ortvalue_from_numpy(values, self.name, 0)
            DEVICE_LOCK.track(value._ortvalue)  # pyright: ignore[reportPrivateUsage]
        return value

    def download(self, value: Any) -> Array:
        with DEVICE_LOCK.shared():
            return value.numpy().copy()


CPU = Device(name="cpu", providers={"CPUExecutionProvider": {}}, tolerance=1e-5)


def pass_threads() -> int:
    """How many threads one forward pass may use."""
    return min(usable_cpus(), _MAX_THREADS)
