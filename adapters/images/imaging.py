"""Runs all the images of a batch, of every row and camera, as one set of jobs for all cores."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...core.episodes import RowsRefusedError
from ...core.errors import MotorpoolError
from ...core.host.parallel import run_all
from ...core.rows import RowFault
from ...core.specs import Array, Tensors
from ..observations.history import Readings
from ..observations.inputs import Gathered

if TYPE_CHECKING:
    from .camera import Camera

_MIN_SPREAD_BYTES = 128 * 128 * 3
"""The work on a raw image up to this size is mostly Python's, so threads would only slow it."""
SMALL_BYTES = 256 * 256 * 3
"""One up to this size takes less time than a hop to a thread and back."""


def prepare(cameras: "Mapping[Camera, bool]", batch: Gathered) -> None:
    """Fills in the frames' `images`. The cameras that are marked true see history rows too."""
    rows = range(len(batch.now.steps))
    jobs, spread = _jobs(cameras, batch.now, rows)
    if batch.past is not None and batch.counts is not None:
        owners = np.repeat(rows, batch.counts).tolist()
        more, large = _jobs(filter(cameras.get, cameras), batch.past, owners)
        jobs, spread = jobs + more, spread or large
    if faults := [fault for fault in run_all(jobs, spread=spread) if fault]:
        first = {fault.row: fault for fault in reversed(faults)}
        raise RowsRefusedError([first[row] for row in sorted(first)])


def is_small(tensors: Tensors) -> bool:
    """Whether these [rows, ...] observations, checked or not, have only small images.

    A file's header takes a while to read, so that is only done for one robot.
    """
    for values in tensors.values():
        if values.dtype.hasobject:
            if values.size != 1 or not _is_small_file(values.item()):
                return False
        elif values.ndim and values.size > SMALL_BYTES * len(values):
            return False
    return True


def _is_small_file(data: object) -> bool:
    from .files import open_image

    if not isinstance(data, bytes) or len(data) > _MIN_SPREAD_BYTES:
        return False
    try:
        with open_image(data, "") as file:
            return 3 * file.height * file.width <= _MIN_SPREAD_BYTES
    except Exception:  # Whatever is wrong is found again by its row's own job.
        return False


def _jobs(
    cameras: "Iterable[Camera]", frames: Readings, rows: Sequence[int]
) -> tuple[list[Callable[[], RowFault | None]], bool]:
    """One for each image, and whether any is worth a thread. `rows` has each frame's row."""
    jobs: list[Callable[[], RowFault | None]] = []
    large = False
    for camera in cameras:
        images = frames.observations[camera.key].tolist()
        outs = frames.images[camera] = np.empty((len(rows), *camera.shape), camera.dtype)
        large = large or camera.size > _MIN_SPREAD_BYTES
        for index, image in enumerate(images):
            jobs.append(functools.partial(_write, camera, image, outs[index], rows[index]))
            large = large or isinstance(image, bytes) or image.size > _MIN_SPREAD_BYTES
    return jobs, large


def _write(camera: "Camera", image: bytes | Array, out: Array, row: int) -> RowFault | None:
    try:
        camera.write(image, out)
    except MotorpoolError as error:
        # Its traceback and context would keep the whole batch alive.
        error.__context__ = None
        return RowFault(row, error.with_traceback(None))
    return None
