"""Image adapters equal Pillow exactly; without antialiasing, SciPy to 0.001 levels."""

import asyncio
import io

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage

from motorpool.core import InvalidInputError, PolicyError, TooLargeError

from ..support.images import FILTER, PHOTO, PIXELS, TURN, camera, encoded
from ..support.local import connection, echoing, play


def padded(corner):
    canvas = PIL.Image.new("RGB", (20, 20))
    canvas.paste(PHOTO.resize((20, 15), FILTER.BILINEAR), corner)
    return canvas


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", PHOTO),
        ('flip = "vertical"', PHOTO.transpose(TURN.FLIP_TOP_BOTTOM)),
        (
            'flip = "horizontal"\nrotate = 90',
            PHOTO.transpose(TURN.FLIP_LEFT_RIGHT).transpose(TURN.ROTATE_90),
        ),
        ("rotate = 180", PHOTO.transpose(TURN.ROTATE_180)),
        ("crop = [10, 20]", PHOTO.crop((10, 10, 30, 20))),
        ("crop = [1, 2, 10, 20]", PHOTO.crop((2, 1, 22, 11))),
        ('resize = [20, 20]\nfit = "stretch"', PHOTO.resize((20, 20), FILTER.BILINEAR)),
        (
            'resize = [45, 7]\nfit = "stretch"\ninterpolation = "bicubic"',
            PHOTO.resize((7, 45), FILTER.BICUBIC),
        ),
        ('resize = [20, 20]\nfit = "pad"', padded((0, 2))),
        ('resize = [20, 20]\nfit = "pad"\nanchor = "bottom_right"', padded((0, 5))),
        ('model_channels = "bgr"', np.asarray(PHOTO)[..., ::-1]),
    ],
)
def test_an_operation_equals_pillows(tmp_path, options, expected):
    policy = echoing(tmp_path, camera(options), *np.shape(expected))
    for seen in (PIXELS, encoded(PHOTO, "png")):
        np.testing.assert_array_equal(play(policy, [seen])[0], expected)


@pytest.mark.parametrize("size", [(12, 17), (50, 64)])
def test_resizing_without_antialiasing_samples_at_pixel_centres(tmp_path, size):
    options = f'resize = {list(size)}\nfit = "stretch"\ninterpolation = "bilinear_no_antialias"'
    zoom = (size[0] / 30, size[1] / 40, 1)
    expected = ndimage.zoom(PIXELS.astype(float), zoom, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(
        play(echoing(tmp_path, camera(options), *size, 3), [PIXELS])[0], expected, atol=1e-3
    )


def test_layout_channels_range_and_statistics_apply_in_order(tmp_path):
    part = "subtract = [0.1, 0.2, 0.3]\nscale = [1, 2, 3]"
    policy = echoing(
        tmp_path, camera('layout = "chw"\nchannels = "bgr"', part, "chw", "[-1, 1]"), 3, 30, 40
    )
    expected = ((PIXELS / 127.5 - 1 - [0.1, 0.2, 0.3]) * [1, 2, 3]).transpose(2, 0, 1)
    np.testing.assert_allclose(
        play(policy, [PIXELS.transpose(2, 0, 1)[::-1]])[0], expected, atol=1e-6
    )


def test_images_of_history_stack_oldest_first(tmp_path):
    policy = echoing(tmp_path, camera("", "history = 2", "chw"), 6, 30, 40, dtype="uint8")
    _, action = play(policy, [PIXELS, 255 - PIXELS])
    np.testing.assert_array_equal(action, np.dstack([PIXELS, 255 - PIXELS]).transpose(2, 0, 1))


async def test_cameras_of_different_sizes_and_a_broken_file_share_a_batch(tmp_path):
    policy = connection(echoing(tmp_path, camera('resize = [8, 8]\nfit = "stretch"'), 8, 8, 3))
    jpeg = encoded(PHOTO, "jpeg")
    seen = [PIXELS, PIXELS[:9], jpeg, jpeg[:200]]
    *actions, error = await asyncio.gather(
        *(policy.episode().act(x) for x in seen), return_exceptions=True
    )
    sources = (PHOTO, PHOTO.crop((0, 0, 40, 9)), PIL.Image.open(io.BytesIO(jpeg)))
    np.testing.assert_array_equal(
        actions, [source.resize((8, 8), FILTER.BILINEAR) for source in sources]
    )
    assert "aren't a whole JPEG or PNG" in str(error)


@pytest.mark.parametrize(
    ("seen", "error", "message"),
    [
        (PIXELS / 255, InvalidInputError, "an image is uint8"),
        (PIXELS.transpose(2, 0, 1), InvalidInputError, r"expected uint8\[any, any, 3\]"),
        (PIXELS[:5], InvalidInputError, "too small to crop"),
        (encoded(PHOTO, "bmp"), InvalidInputError, "JPEG or PNG"),
        (encoded(PIL.Image.new("I;16", (9, 9)), "png"), InvalidInputError, "8 bits a channel"),
        (encoded(PIL.Image.new("1", (5000, 5000)), "png"), TooLargeError, "pixels"),
    ],
    ids=["floats", "planes", "small", "bitmap", "depth", "huge"],
)
def test_a_wrong_image_is_refused(tmp_path, seen, error, message):
    with pytest.raises(error, match=message):
        play(echoing(tmp_path, camera("crop = [8, 8]"), 8, 8, 3), [seen])


def test_how_to_resize_is_never_guessed(tmp_path):
    with pytest.raises(PolicyError, match='needs fit = "stretch" or "pad"'):
        echoing(tmp_path, camera("resize = [8, 8]"), 8, 8, 3)
    with pytest.raises(PolicyError, match="the model's input is"):
        echoing(tmp_path, camera('resize = [8, 8]\nfit = "pad"', layout="chw"), 8, 8, 3)
