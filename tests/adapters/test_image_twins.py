"""The quick ways to decode, move and resize pixels, against Pillow and SciPy on their own."""

import io
import random

import cv2
import msgspec
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from motorpool.adapters.bundle.manifest import Image
from motorpool.adapters.chain import Chain
from motorpool.adapters.images import resizing
from motorpool.adapters.images.camera import Camera
from motorpool.adapters.images.files import open_image, rgb_pixels
from motorpool.core import InvalidInputError, TooLargeError

TURN = PIL.Image.Transpose
SAMPLED = "bilinear_no_antialias"
edges = st.integers(1, 300) | st.integers(64, 300)
sizes = st.tuples(edges, edges)


def noise(size, seed=1):
    """Half of it is black or white, which makes filters overshoot."""
    values = np.random.default_rng(seed).integers(-128, 384, size=(*size, 3))
    return values.clip(0, 255).astype(np.uint8)


def resized(pixels, size, interpolation):
    if interpolation == SAMPLED:
        zoom = (size[0] / pixels.shape[0], size[1] / pixels.shape[1])
        planes = pixels.astype(float).transpose(2, 0, 1)
        return np.dstack(
            [ndimage.zoom(p, zoom, order=1, mode="nearest", grid_mode=True) for p in planes]
        )
    kind = PIL.Image.Resampling[interpolation.upper()]
    return np.asarray(PIL.Image.fromarray(pixels).resize(size[::-1], kind))


def check_resize(source, size, interpolation):
    pixels = noise(source)
    got, expected = (
        resizing.resize(pixels, size, interpolation),
        resized(pixels, size, interpolation),
    )
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3 if interpolation == SAMPLED else 0)


@pytest.fixture
def fresh_choices():
    resizing.chosen_way.cache_clear()
    yield
    resizing.chosen_way.cache_clear()


@settings(max_examples=200)
@given(sizes, sizes, st.sampled_from([*resizing.FILTERS, SAMPLED]))
def test_any_resize_equals_its_twin(source, size, interpolation):
    check_resize(source, size, interpolation)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("source", "size"),
    [((480, 640), (224, 224)), ((720, 1280), (126, 224)), ((224, 224), (512, 512))],
)
def test_usual_cameras_take_the_quick_way(source, size, interpolation):
    assert isinstance(resizing.chosen_way(source, size, interpolation), resizing.WeightedSums)
    check_resize(source, size, interpolation)


@pytest.mark.usefixtures("fresh_choices")
def test_a_pillow_that_rounds_otherwise_is_still_followed(monkeypatch):
    monkeypatch.setattr(resizing, "_WEIGHT_BITS", 14)
    check_resize((200, 300), (90, 110), "bilinear")


@pytest.mark.usefixtures("fresh_choices")
@pytest.mark.parametrize("ipp", [True, False])
@pytest.mark.parametrize("source", [(480, 640), (1080, 1920), (100, 4000)])
def test_sampling_is_as_exact_on_a_build_of_opencv_that_is_not(source, ipp):
    """Intel's routines place samples exactly, and builds for other CPUs lack them."""
    before = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(ipp)
    try:
        check_resize(source, (299, 331), SAMPLED)
    finally:
        cv2.ipp.setUseIPP(before)


@settings(max_examples=200)
@given(
    source=st.tuples(st.integers(4, 120), st.integers(4, 120)),
    size=st.tuples(st.integers(1, 100), st.integers(1, 100)),
    options=st.fixed_dictionaries(
        {
            "layout": st.sampled_from(["hwc", "chw"]),
            "channels": st.sampled_from(["rgb", "bgr"]),
            "flip": st.sampled_from([None, "vertical", "horizontal"]),
            "rotate": st.sampled_from([0, 90, 180, 270]),
            "interpolation": st.sampled_from(["bilinear", "lanczos", SAMPLED]),
            "model_layout": st.sampled_from(["hwc", "chw"]),
            "model_channels": st.sampled_from(["rgb", "bgr"]),
        }
    ),
    cropped=st.booleans(),
    clipped=st.booleans(),
    floats=st.booleans(),
    form=st.sampled_from(["contiguous", "strided", "png"]),
)
def test_a_whole_camera_equals_its_twin(source, size, options, cropped, clipped, floats, form):
    twin = PIL.Image.fromarray(rgb := noise(source))
    if options["flip"]:
        vertical = options["flip"] == "vertical"
        twin = twin.transpose(TURN.FLIP_TOP_BOTTOM if vertical else TURN.FLIP_LEFT_RIGHT)
    twin = twin.rotate(options["rotate"], expand=True)
    crop = [1, 2, twin.height - 3, twin.width - 3] if cropped else None
    twin = twin.crop((2, 1, twin.width - 1, twin.height - 2)) if cropped else twin
    expected = resized(np.asarray(twin), size, options["interpolation"])
    expected = expected[..., ::-1] if options["model_channels"] == "bgr" else expected
    chain = Chain(3, "part", None)
    if floats:
        chain.subtract([10, 20, 30])
        chain.scale([1, -1, 0.5])
        chain.clip((-100, 100) if clipped else None)
    expected = chain(expected)
    expected = expected.transpose(2, 0, 1) if options["model_layout"] == "chw" else expected

    seen = rgb[..., ::-1] if options["channels"] == "bgr" else rgb
    seen = seen.transpose(2, 0, 1) if options["layout"] == "chw" else seen
    seen = {
        "contiguous": np.ascontiguousarray(seen),
        "strided": np.asfortranarray(seen[::-1])[::-1],
        "png": saved(PIL.Image.fromarray(rgb), "png"),
    }[form]
    declared = options | {"crop": crop, "resize": size, "fit": "stretch", "range": (0, 255)}
    camera = Camera(
        "camera",
        msgspec.convert(declared, Image),
        shape=None,
        model_shape=expected.shape,
        per_channel=chain,
        floats=floats,
        where="part",
    )
    camera.write(seen, out := np.full(camera.shape, 99, camera.dtype))
    tolerance = 1e-3 if options["interpolation"] == SAMPLED else 0
    np.testing.assert_allclose(out, expected, rtol=0, atol=tolerance)


def saved(image, file_format="jpeg", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def decoded(data):
    with open_image(data, "it") as file:
        return rgb_pixels(file, data)


def random_jpeg(rng):
    size = (rng.randint(1, 90), rng.randint(1, 90))
    image = PIL.Image.fromarray(noise((9, 9), rng.randrange(99))).resize(size)
    if rng.random() < 0.2:  # Pillow doesn't write these.
        factor = rng.choice(
            [cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440]
        )
        options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
        return cv2.imencode(".jpg", np.asarray(image), options)[1].tobytes()
    exif = PIL.Image.Exif()
    exif[0x0112] = rng.randint(1, 8)  # An orientation, which a camera's adapter doesn't apply.
    subsampling = rng.randrange(3)
    return saved(
        image.convert(rng.choice(["RGB", "RGB", "L"])),
        quality=rng.randint(1, 100),
        subsampling=subsampling,
        keep_rgb=not subsampling and rng.random() < 0.3,
        progressive=rng.random() < 0.3,
        optimize=rng.random() < 0.3,
        restart_marker_blocks=rng.choice([0, 0, 3]),
        exif=exif if rng.random() < 0.3 else b"",
    )


def damaged(data, rng):
    at = rng.randrange(len(data))
    return rng.choice(
        [
            data[:at],
            data[:-2],
            data[:at] + b"\xff\xd9",
            data + rng.randbytes(9),
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + data[at + rng.randint(1, 9) :],
            data[:2] + (b"\xff\xfe\xff\xff" + bytes(0xFFFD)) * 4 + data[2:],  # Long comments.
        ]
    )


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
def test_a_jpeg_is_decoded_or_refused_as_by_pillow():
    rng, refused = random.Random(0), 0
    for _ in range(300):
        whole = random_jpeg(rng)
        for data in (whole, *(damaged(whole, rng) for _ in range(6))):
            try:
                with open_image(data, "it") as file:
                    expected = np.asarray(file.convert("RGB"))
            except (InvalidInputError, TooLargeError) as error:
                refused += 1
                with pytest.raises(type(error), match=str(error)):
                    decoded(data)
            else:
                np.testing.assert_array_equal(decoded(data), expected)
    assert 300 < refused < 1500


def test_cmyk_and_a_header_that_claims_too_much_are_refused():
    with pytest.raises(InvalidInputError, match="mode CMYK"):
        decoded(saved(PIL.Image.new("CMYK", (8, 8))))
    data = saved(PIL.Image.new("RGB", (8, 8)))
    size = data.index(b"\xff\xc0") + 5
    with pytest.raises(TooLargeError):
        decoded(data[:size] + b"\xff\x00\xff\x00" + data[size + 4 :])
