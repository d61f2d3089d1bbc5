"""The limit: no server, and bare ONNX Runtime in the client's process."""

import contextlib
from collections.abc import Generator

from ..forward import Forward
from . import Act, Job


@contextlib.contextmanager
def connect(job: Job) -> Generator[Act]:
    yield Forward(job)
