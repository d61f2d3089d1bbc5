"""The pool, segment sources and the scheduler."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from motorpool.core.errors import InvalidInputError, OverloadedError, TooLargeError
from motorpool.engine.kv import Embeddings, Segments, SegmentSource, Text
from motorpool.engine.kv.scheduler import PREFILL_CELLS
from motorpool.engine.text.checkpoint import Checkpoint

from ..support import checkpoints

IMAGE, OTHER = np.random.default_rng(0).normal(size=(2, 6, checkpoints.HIDDEN)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny"))


def prefilled(core, *segments, **options):
    sequence = core.sequence()
    sequence.prefill(Segments(*segments), **options)
    return sequence


class Lazy(SegmentSource):
    """It hands out one buffer again and again, and notes what it is asked."""

    def __init__(self, *images, quote=None, fail_at=None):
        self.images, self.fail_at, self.asked = images, fail_at, []
        self.num_segments, self.num_cells = len(images), quote or 6 * len(images)
        self.input_cells = {"video": self.num_cells}
        self.buffer = np.empty_like(IMAGE)

    def segment(self, index):
        self.asked.append(index)
        if index == self.fail_at:
            raise OSError("the encoder broke")
        self.buffer[:] = self.images[index]
        return Embeddings(self.buffer, input="video")


class Grid(Segments):
    """An image's six cells are two rows of three, all at one time."""

    OFFSETS = np.array([[0] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]])

    def fill_positions(self, index, base, positions):
        assert isinstance(self.segment(index), Embeddings)
        positions[:] = base + self.OFFSETS


def test_forks_and_later_requests_share_cells(folder):
    core = checkpoints.core(folder, cells=64)
    first = prefilled(core, Text(range(40)))
    forks = [first.fork() for _ in range(8)]
    core.decode(forks, range(8))
    assert core.occupancy().live == 48
    for sequence in (first, *forks):
        sequence.close()
    assert core.occupancy() == (16, 0, 48, 0)
    assert prefilled(core, Text([*range(40), 99])).cached_cells == 40


def test_unused_prefixes_are_evicted_and_live_ones_never(folder):
    core = checkpoints.core(folder, cells=64)
    live = prefilled(core, Text(range(30)))
    expected = prefilled(checkpoints.core(folder), Text(range(30))).decode(7)
    for start in range(1, 5):
        prefilled(core, Text(range(start, start + 34))).close()
    np.testing.assert_array_equal(live.decode(7), expected)


def test_embeddings_are_known_by_content_and_position(folder):
    core = checkpoints.core(folder)
    prefilled(core, Text([1, 2]), Embeddings(IMAGE), Text([3]))
    assert prefilled(core, Text([1, 2]), Embeddings(IMAGE.copy()), Text([4])).cached_cells == 8
    assert prefilled(core, Text([1, 2]), Embeddings(OTHER), Text([3])).cached_cells == 2

    class Later(Segments):
        def fill_positions(self, index, base, positions):
            positions[:] = base + 2 * np.arange(6)

    (moved := core.sequence()).prefill(Later(Text([1, 2]), Embeddings(IMAGE), Text([3])))
    assert moved.cached_cells == 3


def test_a_bidirectional_block_sees_itself_and_matches_only_whole(folder):
    core = checkpoints.core(folder)

    def run(image, bidirectional=True):
        return prefilled(core, Text([1, 2]), Embeddings(image, bidirectional), Text([3]))

    visible = np.tri(9, dtype=bool)
    visible[2:8, 2:8] = True
    x = np.concatenate([checkpoints.embed(folder, [1, 2]), IMAGE, checkpoints.embed(folder, [3])])
    expected = checkpoints.plain_logits(folder, x, visible=visible)
    np.testing.assert_allclose(run(IMAGE).logits, expected, atol=1e-3)
    changed = np.concatenate([IMAGE[:5], OTHER[:1]])
    found = [run(IMAGE), run(changed), run(IMAGE[:5]), run(IMAGE, False)]
    assert [sequence.cached_cells for sequence in found] == [8, 2, 2, 2]
    with pytest.raises(InvalidInputError, match="can't be cut"):
        found[0].truncate(5)


def test_positions_come_in_sections_and_differ_from_cells(folder):
    shape = dataclasses.replace(Checkpoint.read(folder).architecture, sections=(2, 3, 3))
    sequence = checkpoints.core(folder, architecture=shape).sequence()
    sequence.prefill(Grid(Text([1, 2]), Embeddings(IMAGE), Text([3])))
    assert (len(sequence), sequence.position) == (9, 6)
    positions = np.concatenate([[[0] * 3, [1] * 3], 2 + Grid.OFFSETS.T, [[5] * 3]])
    x = np.concatenate([checkpoints.embed(folder, [1, 2]), IMAGE, checkpoints.embed(folder, [3])])
    expected = checkpoints.plain_logits(folder, x, positions=positions.repeat((2, 3, 3), axis=1))
    np.testing.assert_allclose(sequence.logits, expected, atol=1e-3)


def test_a_source_may_reuse_its_buffer_and_hears_of_progress(folder):
    source, progress = Lazy(IMAGE, OTHER), []
    sequence = checkpoints.core(folder).sequence()
    sequence.prefill(source, on_progress=lambda *told: progress.append(told))
    whole = prefilled(checkpoints.core(folder), Embeddings(np.concatenate([IMAGE, OTHER])))
    np.testing.assert_array_equal(sequence.logits, whole.logits)
    assert (source.asked, progress) == ([0, 1], [("video", 6, 12), ("video", 12, 12)])


@pytest.mark.parametrize(("decode_cells", "error"), [(13, OverloadedError), (60, TooLargeError)])
def test_a_refusal_encodes_nothing_and_changes_nothing(folder, decode_cells, error):
    core = checkpoints.core(folder, cells=64)
    prefilled(core, Text(range(30)), decode_cells=10)
    source, before = Lazy(IMAGE, OTHER), core.occupancy()
    with pytest.raises(error):
        core.sequence().prefill(source, decode_cells=decode_cells)
    assert (source.asked, core.occupancy()) == ([], before)
    assert core.sequence().prefill(source, decode_cells=12) == 12


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (Lazy(IMAGE, OTHER, fail_at=1), OSError),
        (Lazy(IMAGE, OTHER, quote=11), InvalidInputError),
        (Lazy(IMAGE, OTHER, quote=13), InvalidInputError),
        (Lazy(IMAGE, OTHER * np.nan), InvalidInputError),
        (Segments(Text([4]), Text([9999])), InvalidInputError),
    ],
)
def test_a_failure_midway_leaves_the_sequence_as_it_was(folder, source, error):
    core = checkpoints.core(folder)
    sequence = prefilled(core, Text([1, 2, 3]), decode_cells=5)
    with pytest.raises(error):
        sequence.prefill(source)
    assert (len(sequence), core.occupancy().live, core.occupancy().reserved) == (3, 3, 5)
    expected = prefilled(checkpoints.core(folder), Text([1, 2, 3])).decode(4)
    np.testing.assert_array_equal(sequence.decode(4), expected)


def test_decoding_goes_on_between_the_chunks_of_a_long_prefill(folder):
    core, passes, done = checkpoints.core(folder, cells=4096), [], threading.Event()
    run, talker = core.decoder.run, prefilled(core, Text([9]))

    def noting(rows, *, decoding):
        passes.append(0 if decoding else len(rows[0].embeddings))
        return run(rows, decoding=decoding)

    def talk():
        while not done.is_set():
            talker.truncate(1)
            talker.decode(5)

    core.decoder.run = noting
    with ThreadPoolExecutor() as pool:
        talking = pool.submit(talk)
        prefilled(core, Text(np.arange(2048) % 200))
        done.set()
        talking.result()
    chunks = np.flatnonzero(passes)
    assert max(passes) == PREFILL_CELLS
    assert 0 in passes[chunks[0] : chunks[-1]]


def test_threads_that_come_and_go_get_what_they_would_alone(folder):
    def chat(core, index):
        with prefilled(core, Text([*range(20), *[index] * (1 + 9 * index)])) as sequence:
            return [sequence.decode(sequence.logits.argmax()) for _ in range(10 + 3 * index)]

    core = checkpoints.core(folder, cells=2048)
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda index: chat(core, index), range(12)))
    for index, logits in enumerate(together):
        np.testing.assert_array_equal(logits, chat(checkpoints.core(folder), index))
    assert core.occupancy().live == core.occupancy().reserved == 0
