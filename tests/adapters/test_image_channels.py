"""Images of any number of channels equal Pillow's result for each channel."""

import io

import numpy as np
import PIL.Image
import pytest
from gymnasium.spaces import Box
from scipy import ndimage

from motorpool.adapters.bundle.folder import Bundle
from motorpool.adapters.pipeline import Pipeline, Signature
from motorpool.core import InvalidInputError, PolicyError, PredictRequest, new_episode_ids
from motorpool.core.host.waiting import OnLoop
from motorpool.core.specs import UNNAMED, TensorSpec
from motorpool.driver.transport import compression
from motorpool.engine.onnx.devices import CPU
from motorpool.engine.onnx.graph import Port
from motorpool.engine.onnx.staging import DevicePixels

from ..support.images import camera, encoded
from ..support.local import echoing, play
from ..support.released import write_bundle

PIXELS = np.random.default_rng(0).integers(256, size=(90, 120, 7), dtype=np.uint8)
SMALL = PIXELS[:6, :8]
LAYOUTS = [(1, "hw"), *((count, layout) for count in (1, 2, 4, 7) for layout in ("hwc", "chw"))]
TURN, FILTER = PIL.Image.Transpose, PIL.Image.Resampling


def laid_out(pixels, layout):
    return {"hwc": pixels, "chw": pixels.transpose(2, 0, 1), "hw": pixels[..., 0]}[layout]


def picture(pixels):
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def each_channel(pixels, operation):
    return np.dstack([operation(PIL.Image.fromarray(p)) for p in pixels.transpose(2, 0, 1)])


@pytest.mark.parametrize(("count", "layout"), LAYOUTS)
@pytest.mark.parametrize("interpolation", ["bilinear", "lanczos", "nearest"])
def test_each_channel_goes_its_own_way(tmp_path, count, layout, interpolation):
    def by_pillow(plane):
        turned = plane.transpose(TURN.FLIP_LEFT_RIGHT).transpose(TURN.ROTATE_90)
        canvas = PIL.Image.new("L", (70, 90))
        canvas.paste(turned.crop((2, 1, 82, 101)).resize((70, 87), FILTER[interpolation.upper()]))
        return canvas

    options = f"""layout = "{layout}"\nflip = "horizontal"\nrotate = 90\ncrop = [1, 2, 100, 80]
        resize = [90, 70]\nfit = "pad"\nanchor = "top_left"\ninterpolation = "{interpolation}" """
    pixels, offsets = PIXELS[..., :count], [*range(count)]
    expected = laid_out(each_channel(pixels, by_pillow).astype(int) + offsets, layout)
    policy = echoing(tmp_path, camera(options, f"offset = {offsets}", layout), *expected.shape)
    files = [encoded(picture(pixels), "png")] if count <= 4 else []
    for action in play(policy, [laid_out(pixels, layout), *files]):
        np.testing.assert_array_equal(action, expected)


@pytest.mark.parametrize(("count", "layout"), LAYOUTS)
def test_without_antialiasing_each_channel_is_sampled(tmp_path, count, layout):
    options = 'resize = [30, 50]\nfit = "stretch"\ninterpolation = "bilinear_no_antialias"'
    pixels, zoom = PIXELS[..., :count], (30 / 90, 50 / 120, 1)
    expected = ndimage.zoom(pixels.astype(float), zoom, order=1, mode="nearest", grid_mode=True)
    expected = laid_out(expected, layout)
    policy = echoing(tmp_path, camera(options, layout=layout), *expected.shape)
    np.testing.assert_allclose(play(policy, [pixels])[0], expected, rtol=0, atol=1e-3)


def test_an_envs_stack_of_images_needs_no_count(tmp_path):
    images = laid_out(SMALL[..., :4], "chw")
    policy = echoing(tmp_path, camera('layout = "chw"', layout="chw", span="[0, 1]"), 4, 6, 8)
    (action,) = play(policy, [images], observation_space=Box(0, 255, images.shape, np.uint8))
    np.testing.assert_array_equal(action, np.float32(images / 255))


@pytest.mark.parametrize("dtype", ["float", "uint8"])
@pytest.mark.parametrize("layout", ["chw", "hwc"])
@pytest.mark.parametrize("order", ["oldest_first", "newest_first"])
def test_gray_history_stacks_as_channels(tmp_path, layout, order, dtype):
    stack = SMALL[..., 3:] if order == "oldest_first" else SMALL[..., :2:-1]
    declared = camera('layout = "hw"', f'history = 4\norder = "{order}"', layout)
    policy = echoing(tmp_path, declared, *laid_out(stack, layout).shape, dtype=dtype)
    actions = play(policy, [*laid_out(SMALL, "chw")])
    np.testing.assert_array_equal(actions[-1], laid_out(stack, layout))


@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_color_and_depth_share_the_channel_axis(tmp_path, layout):
    depth = camera('layout = "hw"', layout=layout).replace('"camera"', '"depth"')
    expected = laid_out(SMALL[..., :4], layout)
    policy = echoing(tmp_path, f"{camera('', layout=layout)}\n{depth}", *expected.shape)
    (action,) = play(policy, [{"camera": SMALL[..., :3], "depth": SMALL[..., 3]}])
    np.testing.assert_array_equal(action, expected)


@pytest.mark.parametrize(
    ("channels", "wanted"),
    [("rgb", "gray"), ("bgr", "gray"), ("rgba", "gray"), ("rgba", "bgr"), ("rgba", None)],
)
def test_colors_convert_as_pillows_do(tmp_path, channels, wanted):
    pixels = PIXELS[..., : len(channels)]
    converted = picture(pixels).convert({"gray": "L", "bgr": "RGB", None: "RGBA"}[wanted])
    expected = np.atleast_3d(converted.resize((80, 60), FILTER.BILINEAR))
    expected = laid_out(expected[..., ::-1] if wanted == "bgr" else expected, "chw")
    options = f'channels = "{channels}"\nresize = [60, 80]\nfit = "stretch"\n'
    options += f'model_channels = "{wanted}"' if wanted else ""
    policy = echoing(tmp_path, camera(options, layout="chw"), *expected.shape)
    raw = pixels[..., ::-1] if channels == "bgr" else pixels
    for action in play(policy, [raw, encoded(picture(pixels), "png")]):
        np.testing.assert_array_equal(action, expected)


@pytest.mark.parametrize(
    ("count", "seen", "message"),
    [
        (1, encoded(picture(SMALL[..., :3]), "png"), 'mode L, got mode RGB.*"gray"'),
        (4, encoded(picture(SMALL[..., :3]), "jpeg"), "mode RGBA, got mode RGB"),
        (7, encoded(picture(SMALL[..., :1]), "png"), "no file holds 7 channels"),
        (4, encoded(picture(PIXELS[..., :4]), "png"), "got a height of 90"),
        (4, SMALL[..., :3], r"expected uint8\[6, 8, 4\]"),
    ],
    ids=["color", "three", "seven", "size", "raw"],
)
def test_no_channel_is_made_up_or_dropped(tmp_path, count, seen, message):
    with pytest.raises(InvalidInputError, match=message):
        play(echoing(tmp_path, camera(""), 6, 8, count), [seen])


@pytest.mark.parametrize(
    ("declared", "shape", "message"),
    [
        (camera('channels = 4\nmodel_channels = "bgr"'), (6, 8, 3), "converts colors"),
        (camera('channels = "rgb"\nlayout = "hw"'), (6, 8, 3), "is one channel"),
        (camera('channels = "rgb"', layout="hw"), (6, 8), '"gray" converts'),
        (camera("channels = 2"), (6, 8, 4), "the model takes"),
        (camera("channels = 2", "history = 4"), (2, 6, 8, 4), "2 \\+ 2 \\+ 2 \\+ 2 channels"),
        (camera("channels = 2", "shape = [6, 8, 4]"), (6, 8, 2), "hwc with 2 channels"),
        (camera("channels = 0"), (6, 8, 1), "give a number"),
        (camera("", layout="chw"), (6, 8, 3), "the model takes"),
    ],
)
def test_channels_that_dont_fit_are_refused_at_load(tmp_path, declared, shape, message):
    with pytest.raises(PolicyError, match=message):
        echoing(tmp_path, declared, *shape)


@pytest.mark.parametrize(("count", "layout"), LAYOUTS)
@pytest.mark.parametrize("file_format", ["png", "jpeg"])
async def test_the_client_compresses_what_a_file_can_hold(tmp_path, count, layout, file_format):
    raw = laid_out(SMALL[..., :count], layout)
    policy = echoing(tmp_path, camera(f'layout = "{layout}"'), 6, 8, count)
    request = PredictRequest(new_episode_ids(1), np.zeros(1, np.int64), {"camera": raw[None]})
    sent = await compression.compressed(request, policy.spec, file_format, OnLoop())
    (image,) = sent.observations["camera"]
    if count > 4:
        np.testing.assert_array_equal(image, raw)
        return
    with PIL.Image.open(io.BytesIO(image)) as file:
        assert file.format == ("JPEG" if (count, file_format) == (1, "jpeg") else "PNG")
        tolerance = 12 if file.format == "JPEG" else 0
        np.testing.assert_allclose(np.atleast_3d(file) * 1.0, SMALL[..., :count], atol=tolerance)


@pytest.mark.parametrize(("count", "layout"), LAYOUTS)
def test_a_device_makes_the_same_values_of_the_pixels(tmp_path, count, layout):
    pixels, scales = SMALL[..., :count], [*range(1, count + 1)]
    expected, floats = laid_out(pixels.astype(int) * scales, layout), np.dtype(np.float32)
    bundle = Bundle.open(write_bundle(tmp_path, "m.onnx", camera("", f"scale = {scales}", layout)))
    spec = TensorSpec(expected.shape, floats)
    pipeline = Pipeline(
        bundle.manifest, Signature({"obs": spec}, {UNNAMED: spec}), bundle.statistics()
    )
    on_device = DevicePixels(
        pipeline.leave_as_pixels("obs"), Port("obs", (1, *expected.shape), floats, 0), CPU
    )
    request = PredictRequest(new_episode_ids(1), np.zeros(1, np.int64), {"camera": pixels[None]})
    uploaded = pipeline.inputs(pipeline.gather(pipeline.complete(request), None), finite=True)[
        "obs"
    ]
    assert uploaded.dtype == np.uint8
    np.testing.assert_array_equal(CPU.download(on_device(uploaded))[0], expected)
