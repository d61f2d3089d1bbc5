"""Where the work on images runs: on all cores, off the event loop, and beside the forward pass."""

import asyncio
import functools
import io
import multiprocessing
import threading

import numpy as np
import PIL.Image
import pytest

from motorpool.adapters.images.camera import Camera
from motorpool.core import ModelSpec, PredictRequest, TensorSpec, new_episode_ids
from motorpool.core.host import parallel
from motorpool.core.host.machine import usable_cpus
from motorpool.core.host.waiting import OnLoop
from motorpool.core.rows import History
from motorpool.core.specs import BYTES
from motorpool.driver.transport import compression
from motorpool.engine import load_policy
from motorpool.engine.overlapping import OverlappingPolicy
from motorpool.engine.runner import Runner

from ..support.local import echoing
from ..support.released import write_bundle

several_cores = pytest.mark.skipif(usable_cpus() < 2, reason="needs two cores")
PIXELS = np.random.default_rng(0).integers(256, size=(4, 300, 400, 3), dtype=np.uint8)


def camera(key="camera", part=""):
    image = 'resize = [8, 8], fit = "stretch", model_layout = "chw", range = [0, 255]'
    return f'[[inputs.obs.parts]]\nfrom = "{key}"\nimage = {{{image}}}\n{part}\n'


def request(**observations):
    rows = len(next(iter(observations.values())))
    return PredictRequest(new_episode_ids(rows), np.zeros(rows, np.int64), observations)


def before(monkeypatch, owner, name, hook):
    original = getattr(owner, name)

    def hooked(*arguments):
        hook()
        return original(*arguments)

    monkeypatch.setattr(owner, name, hooked)


def meeting():
    """A function that returns only when two threads are in it."""
    return functools.partial(threading.Barrier(2).wait, 10)


def meet():
    parallel.run_all([meeting()] * 2)


@several_cores
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    meet()
    (child := multiprocessing.get_context("fork").Process(target=meet)).start()
    child.join()
    assert child.exitcode == 0


@several_cores
def test_an_error_on_another_thread_is_raised():
    wait, caller = meeting(), threading.current_thread()

    def call():
        wait()
        return 1 / (threading.current_thread() is caller)

    with pytest.raises(ZeroDivisionError):
        parallel.run_all([call] * 2)


@several_cores
async def test_one_robots_cameras_are_prepared_at_once(tmp_path, monkeypatch):
    policy = echoing(tmp_path, camera("left") + camera("right"), 6, 8, 8)
    before(monkeypatch, Camera, "write", meeting())
    assert not (await policy.predict(request(left=PIXELS[:1], right=PIXELS[1:2]))).faults


async def test_a_python_model_keeps_its_one_thread_while_batches_overlap(tmp_path, monkeypatch):
    write_bundle(tmp_path, "seeing:load", f"inputs.obs.shape = [3, 8, 8]\n{camera()}")
    (tmp_path / "seeing.py").write_text("def load(): return lambda x: x['obs']")
    policy, threads = load_policy(tmp_path), set()
    before(monkeypatch, Camera, "write", meeting())
    before(monkeypatch, policy._forward, "run", lambda: threads.add(threading.current_thread()))
    replies = await asyncio.gather(*(policy.predict(request(camera=PIXELS[:1])) for _ in range(2)))
    assert not any(reply.faults for reply in replies)
    assert len(threads) == 1


@pytest.mark.parametrize("overlapping", [False, True])
async def test_only_small_images_stay_on_the_loop(tmp_path, monkeypatch, overlapping):
    monkeypatch.setattr(OverlappingPolicy, "suits", lambda *_: overlapping)
    monkeypatch.setattr(Runner, "timed", lambda self, work, _: work())
    policy, threads = echoing(tmp_path, camera(), 3, 8, 8), []
    policy._runner.inline_rows = 1
    before(monkeypatch, Camera, "write", lambda: threads.append(threading.current_thread()))
    small = PIXELS[:1, :8, :8]
    # The second file is short, but has many pixels.
    files = [np.array([jpeg(image)], BYTES) for image in (small[0], 0 * PIXELS[0])]
    for seen in (small, PIXELS[:1], *files):
        assert not (await policy.predict(request(camera=seen))).faults
    assert [t is threading.current_thread() for t in threads] == [True, False, True, False]


async def test_a_bad_image_fails_only_its_row_even_in_history(tmp_path):
    write_bundle(
        tmp_path,
        "pairs:load",
        "horizon = 2\ninputs.obs.shape = [6, 8, 8]\n" + camera(part="history = 2"),
    )
    (tmp_path / "pairs.py").write_text(
        "def load(): return lambda x: {'action_chunk': x['obs'][:, None].repeat(2, axis=1)}"
    )
    policy = load_policy(tmp_path)
    good = [jpeg(image) for image in PIXELS]
    await policy.predict(first := request(camera=PIXELS))
    past = np.array([good[3], good[2][:999], good[1], good[0]], BYTES)
    ones = np.ones(4, np.int64)
    reply = await policy.predict(
        PredictRequest(
            first.episodes,
            2 * ones,
            {"camera": np.array([*good[:3], b"GIF89a"], BYTES)},
            history=History(ones, ones, {"camera": past}, 0 * ones),
        )
    )
    assert [fault.row for fault in reply.faults] == [1, 3]
    assert all("aren't a whole JPEG or PNG" in str(fault.error) for fault in reply.faults)
    for row in (0, 2):
        images = [PIL.Image.open(io.BytesIO(file)) for file in (past[row], good[row])]
        expected = np.dstack([f.resize((8, 8), PIL.Image.Resampling.BILINEAR) for f in images])
        np.testing.assert_array_equal(reply.actions[""][row, 0], expected.transpose(2, 0, 1))


def jpeg(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=95, subsampling=0)
    return file.getvalue()


async def compressed(images, order="hwc_rgb", waiter=None):
    spec = ModelSpec(observations={"c": TensorSpec(images.shape[1:], images.dtype, image=order)})
    sent = await compression.compressed(request(c=images), spec, "jpeg", waiter or OnLoop())
    return sent.observations["c"].tolist()


@pytest.mark.parametrize("order", ["hwc_rgb", "hwc_bgr", "chw_rgb", "chw_bgr"])
@pytest.mark.parametrize("rgb", [PIXELS, PIXELS[:1, :9, :7]], ids=["large", "small"])
async def test_the_client_sends_the_file_that_pillow_makes(order, rgb):
    images = rgb[..., ::-1] if order.endswith("bgr") else rgb
    images = images.transpose(0, 3, 1, 2) if order.startswith("chw") else images
    assert await compressed(images, order) == [*map(jpeg, rgb)]


@several_cores
async def test_the_client_encodes_at_once_and_off_its_loop(monkeypatch):
    wait, threads = meeting(), set()
    hook = lambda: (threads.add(threading.current_thread()), wait())  # noqa: E731
    before(monkeypatch, compression, "_encode", hook)
    await compressed(PIXELS[:2])
    assert threading.current_thread() not in threads


async def test_a_prefetch_is_encoded_before_the_caller_may_block_the_loop():
    waiter = OnLoop()
    prefetch = asyncio.create_task(compressed(PIXELS, waiter=waiter))
    await waiter.let_run()
    assert prefetch.done()
