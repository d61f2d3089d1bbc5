"""The KV core and its sequences. Any thread may use a sequence, but only one at a time."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from ...core.errors import InvalidInputError, TooLargeError
from ...core.specs import Array, describe
from .cells import CellPath, CellTree
from .decoder import Decoder, Row
from .scheduler import Feed, Job, Scheduler
from .segments import Embeddings, Segment, SegmentSource

_In = TypeVar("_In")
_Out = TypeVar("_Out")

Progress: TypeAlias = Callable[[Hashable, int, int], None]
"""Called after each segment of an input, with the input, its cells so far, and its total."""


class Occupancy(NamedTuple):
    """Between passes, the first three add up to the capacity."""

    free: int
    live: int
    unused: int
    reserved: int


class KvCore:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.tree = CellTree(decoder.num_cells)
        self.scheduler = Scheduler(decoder, self.tree)
        self.max_length = min(decoder.num_cells, decoder.architecture.max_positions)
        self.decoding_is_exact = _decoding_is_exact(decoder)
        """Whether decoding gives prefill's bits. If not, decoded cells are never reused, and a
        later prompt prefills those tokens again.
        """

    def sequence(self, *, reuse: bool = True) -> "KvSequence":
        """An empty sequence. Without `reuse`, it neither reads the prefix cache nor adds to it."""
        return KvSequence(self, reuse=reuse)

    def batched(
        self, run: Callable[[Sequence[_In]], Sequence[_Out]], item: _In, *, max_rows: int
    ) -> _Out:
        """Runs `run` between the decoder's passes, on this item and any others waiting for it."""
        job = Job(run, item, max_rows)
        self.scheduler.run([job])
        if job.error is not None:
            raise job.error
        return job.result

    def occupancy(self) -> Occupancy:
        with self.scheduler.lock:
            tree = self.tree
            return Occupancy(tree.num_free, tree.num_live, tree.num_unused, tree.num_reserved)

    def decode(self, sequences: Sequence["KvSequence"], tokens: Sequence[int]) -> None:
        """Appends one token to each, in one batch. If any fails, all are as they were."""
        feeds = [s.decoding_feed(token) for s, token in zip(sequences, tokens, strict=True)]
        lengths = [len(sequence) for sequence in sequences]
        try:
            self.scheduler.run(feeds)
            for feed in feeds:
                if feed.error is not None:
                    raise feed.error
        except BaseException:
            for sequence, length in zip(sequences, lengths, strict=True):
                sequence.truncate(length, logits=sequence.logits)
            raise
        for sequence, feed in zip(sequences, feeds, strict=True):
            sequence.logits = feed.logits


class KvSequence:
    def __init__(self, core: KvCore, *, reuse: bool) -> None:
        self._reuse = reuse
        self._core, self._lock, self._path = core, core.scheduler.lock, CellPath(core.tree)
        self._architecture = core.decoder.architecture
        self._cancelled = threading.Event()
        self.logits: Array | None = None
        """float32[vocabulary], for the next token. None when empty, or after a truncation."""
        self.cached_cells = 0
        """How many cells the last prefill found already there."""

    def __len__(self) -> int:
        """In cells."""
        return len(self._path.cells)

    @property
    def cells(self) -> Array:
        """Cell indices, for `Decoder.read`. Valid until the sequence is truncated or closed."""
        return np.array(self._path.cells)

    @property
    def position(self) -> int:
        """The next segment's first position. After embeddings it may differ from the length."""
        return self._path.tip.next_position

    def prefill(
        self, source: SegmentSource, *, decode_cells: int = 0, on_progress: Progress | None = None
    ) -> int:
        """Appends the source, and returns the length. A failure leaves the sequence as it was.

        It first reserves the source's `num_cells`, and `decode_cells` more for decoding.
        """
        length, reserved, wanted = len(self), self._path.reserved, source.num_cells + decode_cells
        if min(source.num_cells, source.num_segments) < 1 or decode_cells < 0:
            raise InvalidInputError("a prefill needs at least one segment and one cell")
        self._check_length(wanted)
        with self._lock:
            self._path.reserve(wanted)
        try:
            feeds = self._feed_all(source, on_progress)
        except BaseException:
            with self._lock:
                self._path.truncate(length)
                self._path.reserve(
                    min(reserved, self._path.reserved + self._core.tree.num_available)
                )
            raise
        self.logits, self.cached_cells = feeds
        return len(self)

    def decode(self, token: int) -> Array:
        """Appends a token, and returns the logits after it."""
        self._core.decode([self], [token])
        assert self.logits is not None
        return self.logits

    def truncate(self, length: int, *, logits: Array | None = None) -> None:
        """Keeps the first `length` cells. `logits` are the next token's, if the caller has them."""
        with self._lock:
            nodes, ends = self._path.nodes, len(self)
            for node in reversed(nodes):
                if ends <= length:
                    break
                ends -= len(node.cells)
            if ends != length:
                raise InvalidInputError(f"a sequence of {len(self)} cells can't be cut at {length}")
            removed = len(self) - length
            self._path.truncate(length)
            if self._path.reserved:  # The dropped cells return to the reservation.
                self._path.reserve(
                    self._path.reserved + min(removed, self._core.tree.num_available)
                )
        self.logits = logits

    def fork(self) -> "KvSequence":
        """Another sequence with the same cells, of which none is copied."""
        twin = KvSequence(self._core, reuse=self._reuse)
        with self._lock:
            for node in self._path.nodes:
                twin._path.append(self._core.tree.hold(node))
        twin.logits = self.logits
        return twin

    def cancel(self) -> None:
        """From any thread: the call in progress, and later ones, raise CancelledError."""
        self._cancelled.set()

    def close(self) -> None:
        """Empties the sequence. Its cells stay cached until their room is needed."""
        with self._lock:
            self._path.truncate(0)
            self._path.reserve(0)
            self._core.scheduler.leave()
        self.logits = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def decoding_feed(self, token: int) -> Feed:
        self._check_length(1)
        tokens = self._tokens([token])
        key = int(token) if self._reuse and self._core.decoding_is_exact else None
        return Feed(self._path, tokens, self._counting_up(1), [key], self._cancelled, decoding=True)

    def _feed_all(
        self, source: SegmentSource, on_progress: Progress | None
    ) -> tuple[Array | None, int]:
        left, cached, logits, inputs = source.num_cells, 0, None, Counter[Hashable]()
        for index in range(source.num_segments):
            segment = source.segment(index)
            left -= len(segment)
            if not len(segment) or left < 0 or (left == 0) != (index == source.num_segments - 1):
                raise InvalidInputError(
                    f"the source's segments must add up to its quote of {source.num_cells} cells, "
                    f"but segment {index} has {len(segment)}, which leaves {left}"
                )
            feed = self._feed(source, index, segment)
            feed.wants_logits = left == 0
            self._core.scheduler.run([feed])
            if feed.error is not None:
                raise feed.error
            logits, cached = feed.logits, cached + feed.cached
            if segment.input is not None:
                inputs[segment.input] += len(segment)
                if on_progress is not None:
                    on_progress(
                        segment.input,
                        inputs[segment.input],
                        source.input_cells.get(segment.input, 0),
                    )
        if inputs != Counter(source.input_cells):
            raise InvalidInputError(
                f"the source quoted {dict(source.input_cells)} for its inputs, not {dict(inputs)}"
            )
        return logits, cached

    def _feed(self, source: SegmentSource, index: int, segment: Segment) -> Feed:
        positions = self._counting_up(len(segment))
        keys: Sequence[Hashable | None]
        if isinstance(segment, Embeddings):
            content, base = self._embeddings(segment.rows), self.position
            source.fill_positions(index, base, positions)
            if not base <= positions.min() <= positions.max() < self._architecture.max_positions:
                raise InvalidInputError(
                    f"segment {index}: positions must be from {base} to the model's last"
                )
            keys = [_digest(row, place) for row, place in zip(content, positions.T, strict=True)]
        else:
            content = self._tokens(segment.tokens)
            keys = content.tolist()
        if segment.bidirectional:
            keys = [tuple(keys)]
        if not self._reuse:
            keys = [None] * len(keys)
        return Feed(
            self._path,
            content,
            positions,
            keys,
            self._cancelled,
            bidirectional=segment.bidirectional,
        )

    def _counting_up(self, count: int) -> Array:
        return np.tile(self.position + np.arange(count), (len(self._architecture.sections), 1))

    def _check_length(self, more: int) -> None:
        if len(self) + more > self._core.max_length:
            raise TooLargeError(
                f"this needs {len(self) + more:,} cells, but the model's context and num_cells "
                f"allow {self._core.max_length:,}"
            )

    def _tokens(self, tokens: Sequence[int] | Array) -> Array:
        ids, size = np.asarray(tokens), self._architecture.vocab_size
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < size:
            raise InvalidInputError(f"tokens must be a list of whole numbers from 0 to {size - 1}")
        return ids

    def _embeddings(self, given: Array) -> Array:
        rows, size = np.asarray(given, np.float32), self._architecture.hidden_size
        if rows.shape[1:] != (size,) or not np.isfinite(rows).all():
            raise InvalidInputError(
                f"embeddings must be finite and [cells, {size}], "
                f"not {describe(rows.dtype, rows.shape)}"
            )
        return rows


def _digest(row: Array, position: Array) -> bytes:
    return hashlib.blake2b(row.tobytes() + position.tobytes(), digest_size=16).digest()


def _decoding_is_exact(decoder: Decoder) -> bool:
    """Whether decoding gives prefill's bits, which depends on the kernels. It warms them up too."""
    count = min(20, decoder.num_cells)
    cells = np.arange(count)
    embeddings = decoder.embed(cells % decoder.architecture.vocab_size)
    positions = np.tile(cells, (len(decoder.architecture.sections), 1))
    prefilled = decoder.run([Row(embeddings, positions, cells)], decoding=False)
    decoded = None
    for end in range(max(1, count - 4), count + 1):
        row = Row(embeddings[end - 1 : end], positions[:, end - 1 : end], cells[:end])
        decoded = decoder.run([row], decoding=True)
    return decoded is not None and np.array_equal(prefilled, decoded)
