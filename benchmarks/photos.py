"""Bundles that resize a 480x640 camera for a trivial model, and photo-like images to send them."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import PIL.Image
from scipy import ndimage

from .answers import CYCLE
from .sides import Model

LANES = 32
SIZE = (224, 224)
SPOTS = ((0, 0), (31, 200), (112, 111), (170, 57), (223, 223))
"""The action is the three channels of the resized image at each of these rows and columns."""

CAMERA_JPEG = {"quality": 85, "subsampling": "4:2:2"}
"""Typical of a USB camera's Motion JPEG."""
CLIENT_JPEG = {"quality": 95, "subsampling": "4:4:4"}
"""What `compress="jpeg"` makes."""

_SHAPE = (480, 640)
_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
spots (float[N, 3, 224, 224] pixels) => (float[N, {count}] actions)
    <int64[{count}] places = {{{places}}}> {{
    flat = Flatten(pixels)
    actions = Gather<axis = 1>(flat, places)
}}
"""
_MANIFEST = """
model = "policy.onnx"

[[inputs.pixels.parts]]
from = "camera"

[inputs.pixels.parts.image]
resize = [224, 224]
fit = "stretch"
interpolation = "{interpolation}"
model_layout = "chw"
range = [0, 1]
"""


def bundle(
    folder: Path,
    interpolation: str = "bilinear",
    *,
    jpeg: dict[str, Any] | None = None,
    send_files: bool = False,
) -> Model:
    """Its answers are Pillow's or SciPy's, for images that have been through `jpeg`, if given."""
    folder.mkdir()
    places = [(c * SIZE[0] + y) * SIZE[1] + x for y, x in SPOTS for c in range(3)]
    graph = _GRAPH.format(count=len(places), places=", ".join(map(str, places)))
    onnx.save(onnx.parser.parse_model(graph), folder / "policy.onnx")
    (folder / "policy.toml").write_text(_MANIFEST.format(interpolation=interpolation))

    sent = seen = _photos()
    if jpeg is not None:
        files = [_encoded(photo, jpeg) for photo in sent]
        seen = [np.asarray(PIL.Image.open(io.BytesIO(file))) for file in files]
        sent = np.array(files) if send_files else sent
    actions = np.array([*map(_REFERENCES[interpolation], seen)]) / 255
    np.savez(
        answers := folder.with_suffix(".npz"),
        actions=actions.reshape(CYCLE, LANES, -1),
        camera=sent.reshape(CYCLE, LANES, *sent.shape[1:]),
    )
    return Model(released=str(folder), given=str(folder / "policy.onnx"), answers=str(answers))


def _by_pillow(photo: np.ndarray) -> np.ndarray:
    small = np.asarray(PIL.Image.fromarray(photo).resize(SIZE, PIL.Image.Resampling.BILINEAR))
    return np.array([small[spot] for spot in SPOTS])


def _by_scipy(photo: np.ndarray) -> np.ndarray:
    centres = ((np.array(SPOTS) + 0.5) * _SHAPE / SIZE - 0.5).T
    planes = photo.transpose(2, 0, 1)
    return np.transpose([ndimage.map_coordinates(p, centres, float, order=1) for p in planes])


_REFERENCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bilinear": _by_pillow,
    "bilinear_no_antialias": _by_scipy,
}


def _encoded(photo: np.ndarray, options: dict[str, Any]) -> bytes:
    PIL.Image.fromarray(photo).save(file := io.BytesIO(), "jpeg", **options)
    return file.getvalue()


@functools.cache
def _photos() -> np.ndarray:
    """Views of one scene that, like a photo, has detail at every scale, more of it in brightness
    than in colour, and a sensor's noise. A JPEG's size and cost turn on those.
    """
    rng, edge = np.random.default_rng(0), 1024
    frequencies = np.hypot(np.fft.fftfreq(edge)[:, None], np.fft.rfftfreq(edge)).clip(1 / edge)

    def texture(slope: float) -> np.ndarray:
        field = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(edge, edge))) / frequencies**slope)
        return (field - field.mean()) / field.std()

    colour = np.dstack([texture(1.8) for _ in range(3)])
    scene = 120 + 45 * texture(1.3)[..., None] + 20 * colour + rng.normal(0, 1.5, colour.shape)
    scene = scene.clip(0, 255).astype(np.uint8)
    corners = rng.integers(edge - np.array(_SHAPE), size=(CYCLE * LANES, 2))
    return np.array([scene[y : y + _SHAPE[0], x : x + _SHAPE[1]] for y, x in corners])
