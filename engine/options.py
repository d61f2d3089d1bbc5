"""What the operator can ask of a device, and the size at which a model counts as heavy."""

from typing import TypeAlias

from ..core.errors import PolicyError, nearest

DeviceChoice: TypeAlias = str
"""auto, cpu, cuda or webgpu, and then any options, as in "cuda+graphs+pinned"."""

LOSSY_OPTIONS = frozenset({"fp16", "tensorrt"})
_OPTIONS = ("pinned", "graphs", "images", "overlap", *sorted(LOSSY_OPTIONS))

HEAVY_BYTES = 2**24
"""From this size, threads work within each op. Below it they take whole rows, which keeps every
row's bits the same in any batch. It goes by size, since a timing could flip between two runs."""


def parse_device(choice: DeviceChoice) -> tuple[str, frozenset[str]]:
    """The kind of device, and the options. Raises PolicyError."""
    kind, *options = choice.split("+")
    if kind not in ("auto", "cpu", "cuda", "webgpu"):
        raise PolicyError(
            f"the device can't be {choice!r}: it is auto, cpu or, for a GPU, cuda or webgpu"
        )
    for option in options:
        if option not in _OPTIONS:
            raise PolicyError(f"the device can't be {choice!r}: {nearest(option, _OPTIONS)}")
    if {"graphs", "tensorrt"} <= set(options):
        raise PolicyError("+graphs and +tensorrt don't go together")
    return kind, frozenset(options)
