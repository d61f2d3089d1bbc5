"""480x640 cameras, to models so small that the time is all transport and adapters."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import field, models, photos
from .contest import P50, Results, contest
from .harness import Figure
from .running import Side
from .sides import Load, Model

PILLOW = Side("Pillow's resize alone, on one thread", None, "pillow")


def run() -> Iterator[Results | Figure]:
    ours = field.motorpool(blocking=True)
    sides = [*ours, field.OPENPI, field.RLMESH]
    yield (results := contest("three cameras", sides, Load(model=models.cameras()), P50))
    yield from results.compare(ours, [field.OPENPI], at_most=1 / 3)

    with tempfile.TemporaryDirectory() as scratch:
        yield from _resized(Path(scratch))


def _resized(scratch: Path) -> Iterator[Results | Figure]:
    model = photos.bundle(scratch / "bilinear")
    yield from _against_released("resized as Pillow does", model, of_pillow=1.5)
    model = photos.bundle(scratch / "sampled", "bilinear_no_antialias")
    yield from _against_released("resized without antialiasing", model, by_default=4)
    model = photos.bundle(scratch / "files", jpeg=photos.CAMERA_JPEG, send_files=True)
    yield from _against_released("as JPEG files", model, over_tcp=2)
    model = photos.bundle(scratch / "compressed", jpeg=photos.CLIENT_JPEG)
    yield from _against_released('with compress="jpeg"', model, over_tcp=2, compress="jpeg")


def _against_released(
    how: str,
    model: Model,
    *,
    of_pillow: float | None = None,
    by_default: float | None = None,
    over_tcp: float | None = None,
    **settings: str,
) -> Iterator[Results | Figure]:
    """The three numbers are targets. The last two are against 0.1.0 on the same transport."""
    ours, before = (side(blocking=True, **settings) for side in (field.motorpool, field.released))
    sides = [*ours, *before, *([PILLOW] if of_pillow else [])]
    load = Load(model=model, lanes=photos.LANES)
    yield (results := contest(f"{photos.LANES} lanes of cameras, {how}", sides, load))
    yield from results.compare(ours[:1], [PILLOW], at_least=of_pillow)
    yield from results.compare(ours[1:], [PILLOW])
    for side, reference, target in zip(ours, before, (by_default, over_tcp), strict=True):
        yield from results.compare([side], [reference], at_least=target)
