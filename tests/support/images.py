"""A small photo, and the declarations of a camera."""

import io

import numpy as np
import PIL.Image

PIXELS = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
PHOTO = PIL.Image.fromarray(PIXELS)
TURN, FILTER = PIL.Image.Transpose, PIL.Image.Resampling


def camera(options, part="", layout="hwc", span="[0, 255]"):
    image = f'[inputs.obs.parts.image]\nmodel_layout = "{layout}"\nrange = {span}\n{options}'
    return f'[[inputs.obs.parts]]\nfrom = "camera"\n{part}\n{image}'


def encoded(image, file_format):
    image.save(file := io.BytesIO(), file_format)
    return file.getvalue()
