"""Prepares all the images of a batch, of every row and camera, together on all cores."""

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
"""An image up to this size takes less time than a hop to a thread and back."""


def prepare(cameras: "Mapping[Camera, bool]", batch: Gathered) -> None:
    """Fills in the readings' `images`. A camera that maps to True also gets the history rows."""
    rows = range(len(batch.now.steps))
    writes, spread = _writes(cameras, batch.now, rows)
    if batch.past is not None and batch.counts is not None:
        owners = np.repeat(rows, batch.counts).tolist()
        more, large = _writes(filter(cameras.get, cameras), batch.past, owners)
        writes, spread = writes + more, spread or large
    if faults := [fault for fault in run_all(writes, spread=spread) if fault]:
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
    except Exception:  # `prepare` finds the same error, and makes it that row's fault.
        return False


def _writes(
    cameras: "Iterable[Camera]", readings: Readings, rows: Sequence[int]
) -> tuple[list[Callable[[], RowFault | None]], bool]:
    """A call for each image, and whether any is worth a thread. `rows` has each reading's row."""
    writes: list[Callable[[], RowFault | None]] = []
    large = False
    for camera in cameras:
        images = readings.observations[camera.key].tolist()
        outs = readings.images[camera] = np.empty((len(rows), *camera.shape), camera.dtype)
        large = large or camera.size > _MIN_SPREAD_BYTES
        for index, image in enumerate(images):
            writes.append(functools.partial(_write, camera, image, outs[index], rows[index]))
            large = large or isinstance(image, bytes) or image.size > _MIN_SPREAD_BYTES
    return writes, large


def _write(camera: "Camera", image: bytes | Array, out: Array, row: int) -> RowFault | None:
    try:
        camera.write(image, out)
    except MotorpoolError as error:
        # Its traceback and context would keep the whole batch alive.
        error.__context__ = None
        return RowFault(row, error.with_traceback(None))
    return None
