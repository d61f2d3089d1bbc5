"""What this process may use."""

import os
import subprocess
from pathlib import Path


def usable_cpus() -> int:
    """The cores that this process is allowed to run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_nvidia_card() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True  # Even if its driver is too broken for nvidia-smi.
    try:
        return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    except OSError:
        return False
