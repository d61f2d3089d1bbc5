"""Runs all the images of a batch, of every row and camera, as one set of jobs for all cores."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..core.episodes import RowsRefusedError
from ..core.errors import MotorpoolError
from ..core.parallel import run_all
from ..core.rows import RowFault
from ..core.specs import Array
from .inputs import Batch

if TYPE_CHECKING:
    from .camera import Camera

SMALL_BYTES = 128 * 128 * 3
"""The work on a raw image up to this size is mostly Python's, so threads would only slow it."""


def prepare(cameras: "Mapping[Camera, bool]", batch: Batch) -> None:
    """Fills in the frames' `images`. The cameras that are marked true see history rows too."""
    jobs: list[Callable[[], RowFault | None]] = []
    spread = False
    for frames in filter(None, (batch.now, batch.past)):
        rows = range(len(batch.now.steps))
        if frames is batch.past and batch.counts is not None:
            rows = np.repeat(rows, batch.counts).tolist()
        frames.images = {
            camera: np.empty((len(rows), *camera.shape), camera.dtype)
            for camera, remembered in cameras.items()
            if remembered or frames is batch.now
        }
        for camera, outs in frames.images.items():
            for row, image, out in zip(rows, frames.observations[camera.key], outs, strict=True):
                jobs.append(functools.partial(_write, camera, image, out, row))
                spread = (
                    spread or isinstance(image, bytes) or max(image.size, out.size) > SMALL_BYTES
                )
    faults = [*filter(None, run_all(jobs, spread=spread))]
    if faults:
        first = {fault.row: fault for fault in reversed(faults)}
        raise RowsRefusedError([first[row] for row in sorted(first)])


def all_small(cameras: "Iterable[Camera]", tensors: Iterable[Array]) -> bool:
    """Whether what comes, as [rows, ...], and what is made of it are both small for each row."""
    return all(camera.size <= SMALL_BYTES for camera in cameras) and all(
        not values.dtype.hasobject and values.size <= SMALL_BYTES * sum(values.shape[:1])
        for values in tensors
    )


def _write(camera: "Camera", image: bytes | Array, out: Array, row: int) -> RowFault | None:
    try:
        camera.write(image, out)
    except MotorpoolError as error:
        # Its traceback and context would keep the whole batch alive.
        error.__context__ = None
        return RowFault(row, error.with_traceback(None))
    return None
