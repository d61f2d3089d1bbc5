"""The `motorpool` command. Only here does the driver meet the engine and the service."""

import os
import signal
import sys

from ..core.errors import MotorpoolError


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's errors also come as exceptions.
    from .app import app  # Worker processes import this module too, and have no use for it.

    # A shell ignores SIGINT in background commands, and Slurm or Kubernetes send SIGTERM.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app()
    except MotorpoolError as error:
        from .output import printable

        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
