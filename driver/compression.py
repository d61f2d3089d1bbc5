"""Sends camera images as JPEG or PNG files, for a network slower than encoding them."""

import io
from dataclasses import replace

import numpy as np

from ..core.errors import UnsupportedError
from ..core.rows import PredictRequest
from ..core.specs import BYTES, Array, ModelSpec, Tensors

_OPTIONS = {"jpeg": {"quality": 95, "subsampling": 0}, "png": {"compress_level": 1}}


def compressed(request: PredictRequest, spec: ModelSpec, file_format: str) -> PredictRequest:
    def convert(observations: Tensors) -> Tensors:
        converted = dict(observations)
        for key, tensor in (spec.observations or {}).items():
            if tensor.image and key in converted and converted[key].dtype == np.uint8:
                files = [_encode(image, tensor.image, file_format) for image in converted[key]]
                converted[key] = np.array(files, BYTES)
        return converted

    history = request.history
    history = history and replace(history, observations=convert(history.observations))
    return replace(request, observations=convert(request.observations), history=history)


def _encode(image: Array, order: str, file_format: str) -> bytes:
    try:
        import PIL.Image
    except ImportError:
        raise UnsupportedError("compressing images needs Pillow: pip install pillow") from None

    pixels = image.transpose(1, 2, 0) if order.startswith("chw") else image
    pixels = np.ascontiguousarray(pixels[..., ::-1] if order.endswith("bgr") else pixels)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, file_format, **_OPTIONS[file_format])
    return file.getvalue()
