"""Templates and packed columns, against their slow twins: protobuf, and merging arrays."""

import random

import numpy as np
import pytest

from motorpool.core import (
    EPISODE_ID,
    History,
    InvalidInputError,
    Prediction,
    PredictRequest,
    Timing,
    Usage,
)
from motorpool.core.checks import has_repeats
from motorpool.core.columns import pack
from motorpool.core.rows import merge
from motorpool.core.wire import codec
from motorpool.core.wire.fields import varint
from motorpool.core.wire.templates import reply_template, request_template


def values(rng, dtype, *shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.randbytes(size), dtype).reshape(shape)


def tensors(form, rng, *leading):
    """`form` decides the keys, types and shapes, and `rng` the values."""
    return {
        key: values(rng, form.choice("Bfdqe"), *leading, *form.choice([(), (1,), (3, 2), (200,)]))
        for key in form.sample(["", "a", "é/b"], form.randint(1, 3))
    }


def request_like(seed, rng):
    form = random.Random(seed)
    rows, past = form.randint(1, 3), form.choice([0, 0, 2])
    seen, total = tensors(form, rng, rows), rows * past
    history = past and History(
        np.full(rows, past), values(rng, "q", total), tensors(form, rng, total), np.arange(total)
    )
    seeds, played = (form.choice([None, values(rng, kind, rows)]) for kind in "Qq")
    episodes, steps = values(rng, EPISODE_ID, rows), values(rng, "q", rows)
    return PredictRequest(episodes, steps, seen, seeds, played, history or None)


def encoded(request, route_id="route", timeout_ms=300):
    return b"".join(codec.encode_stream_message(route_id, [request], timeout_ms, None))


def mutated(data, rng):
    changed = bytearray(data)
    changed[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(changed)


@pytest.mark.parametrize("seed", range(60))
def test_a_request_is_written_read_and_merged_as_protobuf_and_numpy_would(seed):
    rng = random.Random(seed)
    requests = [request_like(seed, rng) for _ in range(3)]
    packed = [*map(pack, requests)]
    (layout,) = {layout for layout, _ in packed}
    assert encoded(layout.merge([columns for _, columns in packed])) == encoded(merge(requests))

    template, data = request_template(layout, 5, 300), encoded(requests[0])
    assert template.write((b"route", *packed[0][1])) == data
    for other in (mutated(data, rng) for _ in range(100)):
        if (blanks := template.read(other)) is not None and blanks[0].isascii():
            assert encoded(layout.merge([blanks[1:]]), blanks[0].decode()) == other
    assert template.read(encoded(requests[0], timeout_ms=301)) is None


def test_a_request_cant_claim_the_history_rows_of_another():
    def claiming(count):
        history = History(np.array([count]), np.arange(2), {"x": np.ones(2)}, np.arange(2))
        return pack(PredictRequest(np.zeros(1, EPISODE_ID), np.array([2]), {}, history=history))

    with pytest.raises(InvalidInputError):
        claiming(3)[0].merge([claiming(3)[1], claiming(1)[1]])


@pytest.mark.parametrize("seed", range(60))
def test_a_reply_is_written_and_read_as_protobuf_would(seed):
    rng = random.Random(seed)
    rows, batch_rows = rng.randint(1, 3), rng.choice([1, 127, 128, 4096, 70_000])
    actions, usage = tensors(rng, rng, rows, 2), Usage(rows, 2 * rows)
    timing = Timing(rng.random(), rng.random(), rng.random(), batch_rows)
    template = reply_template(actions, usage, "v1", batch_rows)
    data = template.write(
        [*(v.tobytes() for v in actions.values()), *timing[:3], varint(batch_rows)]
    )
    assert data == codec.encode_results([Prediction(actions, (), timing, usage, ["v1"])])
    assert template.prediction(data).timing == timing
    for other in (mutated(data, rng) for _ in range(100)):
        if (prediction := template.prediction(other)) is not None:
            assert codec.encode_results([prediction]) == codec.encode_results(
                codec.decode_results(other)
            )


def test_a_repeat_is_found_among_many_ids_even_if_their_ends_are_alike():
    ids = np.zeros((300, 2), np.uint64)
    ids[:, 0] = np.arange(300)
    assert not has_repeats(ids.view(EPISODE_ID).ravel())
    ids = ids[:, ::-1].copy()
    ids[299] = ids[7]
    assert has_repeats(ids.view(EPISODE_ID).ravel())
