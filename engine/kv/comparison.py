"""Checks a decoder on a GPU, or in half precision, against float32 on the CPU."""

import numpy as np

from ...core.specs import Array
from ..onnx.devices import CPU, pass_threads
from ..onnx.placement import Placement, check_agreement
from .decoder import Decoder, Row
from .weights import Weights

_NUM_TOKENS = 20


def compare_with_cpu(decoder: Decoder, weights: Weights) -> Placement:
    """Raises PolicyError if they disagree.

    It overwrites the first cells, so the decoder must not be in use yet.
    """
    count, half = min(_NUM_TOKENS, decoder.num_cells), decoder.dtype == np.float16
    plain = Decoder(
        decoder.architecture,
        weights,
        CPU,
        precision="float32",
        num_cells=count,
        threads=pass_threads(),
    )
    expected = _results(plain, count)
    differences = [
        check_agreement(decoder.device, what, values, expected[what], float16=half)
        for what, values in _results(decoder, count).items()
    ]
    return Placement(decoder.device, decoder.sessions, differences)


def _results(decoder: Decoder, count: int) -> dict[str, Array]:
    """The output of each kind of pass: a prefill, a decode of two lengths, and a read."""
    shape, cells = decoder.architecture, np.arange(count)
    embeddings = decoder.embed(np.random.default_rng(0).integers(shape.vocab_size, size=count))
    positions = np.tile(cells, (len(shape.sections), 1))
    decoded = [
        Row(embeddings[end - 1 : end], positions[:, end - 1 : end], cells[:end])
        for end in (count, count // 2 or 1)
    ]
    return {
        "a prefill's output": decoder.run([Row(embeddings, positions, cells)], decoding=False),
        "a decoded token's output": decoder.run(decoded, decoding=True),
        "the KV cache": decoder.device.download(decoder.read([cells])["cells"]),
    }
