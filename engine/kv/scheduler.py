"""Batches the work of many threads: a pass of decode rows, then some prefill, and again.

There is no thread of its own. Whichever caller finds the decoder idle runs the next pass, for all.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...core.errors import BrokenReplyError, MotorpoolError
from ...core.model import as_error
from ...core.specs import Array
from .cells import CellTree, Path
from .decoder import MAX_ROWS, Decoder, Row

CHUNK_CELLS = 128
"""Of prefill between two passes of decoding. A bidirectional block can't be split."""
_MAX_READ_CELLS = 2**15
"""Rows times the longest of them, so that one long sequence doesn't widen many short ones."""
_REJOIN_S = 0.005


class CancelledError(MotorpoolError):
    """The sequence was cancelled, and is as it was before the call."""


@dataclass(eq=False)
class Feed:
    """A segment to append to a path, or one decoded token."""

    path: Path
    content: Array
    """Token ids, or embeddings."""
    positions: Array
    keys: Sequence[Hashable | None]
    """One for each cell, or one for the whole of a bidirectional block."""
    cancelled: threading.Event
    decoding: bool = False
    bidirectional: bool = False
    wants_logits: bool = True

    done: int = 0
    cached: int = 0
    """How many of the cells done were found in the tree."""
    logits: Array | None = None
    error: MotorpoolError | None = None
    thread: int = field(default_factory=threading.get_ident)

    @property
    def finished(self) -> bool:
        return self.error is not None or self.done == len(self.content)


class Scheduler:
    def __init__(self, decoder: Decoder, tree: CellTree) -> None:
        self._decoder, self._tree = decoder, tree
        self.lock = threading.Condition()
        """Guards the tree and every path."""
        self._waiting: list[Feed] = []
        self._leading = False
        self._expected: set[int] = set()  # The threads that decoded in the last pass.
        self._prefilled = 0  # Cells, since that pass.

    def run(self, feeds: Sequence[Feed]) -> None:
        """Returns when each has finished or has an error."""
        with self.lock:
            self._waiting += feeds
            self.leave()
            try:
                while not all(feed.finished for feed in feeds):
                    if self._leading:
                        self.lock.wait()
                    else:
                        self._lead()
            finally:
                self._waiting = [feed for feed in self._waiting if feed not in feeds]

    def leave(self) -> None:
        """With the lock held: the next pass needn't wait for this thread."""
        self._expected.discard(threading.get_ident())
        if not self._expected:
            self.lock.notify_all()

    def _lead(self) -> None:
        self._leading = True
        try:
            # They are only picking their next token. Without them, batches would split in two.
            self.lock.wait_for(lambda: not self._expected, _REJOIN_S)
            self._expected.clear()
            if shares := self._schedule():
                self._hand_out(shares, self._forward(shares))
        finally:
            self._leading = False
            self.lock.notify_all()

    def _schedule(self) -> list[tuple[Feed, list[int]]]:
        """The feeds of the next pass, and the cells that each will write."""
        for feed in self._waiting:
            if feed.cancelled.is_set() and not feed.finished:
                feed.error = CancelledError("the sequence was cancelled")
            elif not feed.decoding:
                _follow_cached(feed)
        decoding = [feed for feed in self._waiting if feed.decoding and not feed.finished]
        prefill = next(
            (feed for feed in self._waiting if not (feed.decoding or feed.finished)), None
        )
        if prefill is not None and (not decoding or self._prefilled < CHUNK_CELLS):
            left = len(prefill.content) - prefill.done
            count = left if prefill.bidirectional else min(left, CHUNK_CELLS)
            self._prefilled += count
            return [(prefill, prefill.path.take(count))]

        self._prefilled, longest = 0, 0
        shares: list[tuple[Feed, list[int]]] = []
        for feed in decoding[:MAX_ROWS]:
            longest = max(longest, len(feed.path.cells))
            if shares and longest * (len(shares) + 1) > _MAX_READ_CELLS:
                break
            try:
                shares.append((feed, feed.path.take(1)))
            except MotorpoolError as error:
                feed.error = error
        return shares

    def _forward(self, shares: list[tuple[Feed, list[int]]]) -> Array | MotorpoolError:
        rows: list[Row] = []
        for feed, cells in shares:
            span = slice(feed.done, feed.done + len(cells))
            content = feed.content[span]
            embeddings = self._decoder.embed(content) if content.ndim == 1 else content
            table = np.array(feed.path.cells + cells)
            rows.append(Row(embeddings, feed.positions[:, span], table, feed.bidirectional))
        self.lock.release()
        try:
            return self._decoder.run(rows, decoding=shares[0][0].decoding)
        except Exception as error:
            return as_error(error)
        except BaseException:  # Ctrl-C. The other callers' feeds run again.
            with self.lock:
                for feed, cells in shares:
                    self._tree.put_back(cells)
                    feed.path.reserve(
                        feed.path.reserved + min(len(cells), self._tree.num_available)
                    )
            raise
        finally:
            self.lock.acquire()

    def _hand_out(
        self, shares: list[tuple[Feed, list[int]]], logits: Array | MotorpoolError
    ) -> None:
        for index, (feed, cells) in enumerate(shares):
            if isinstance(logits, MotorpoolError) or not np.isfinite(logits[index]).all():
                self._tree.put_back(cells)
                broken = BrokenReplyError("the model's logits hold NaN or infinity")
                feed.error = logits if isinstance(logits, MotorpoolError) else broken
                continue
            for held in [cells] if feed.bidirectional else ([cell] for cell in cells):
                span = slice(feed.done, feed.done + len(held))
                after = max(feed.path.tip.next_position, int(feed.positions[:, span].max()) + 1)
                feed.path.append(self._tree.add(feed.path.tip, feed.keys[feed.done], held, after))
                feed.done += len(held)
            feed.logits = logits[index].copy()
            if feed.decoding:
                self._expected.add(feed.thread)


def _follow_cached(feed: Feed) -> None:
    """Skips what the tree has, perhaps only since the last pass. Logits need the end to be run."""
    step = len(feed.content) if feed.bidirectional else 1
    while (
        not feed.finished
        and feed.done + step + feed.wants_logits <= len(feed.content)
        and feed.path.follow(feed.keys[feed.done])
    ):
        feed.done += step
        feed.cached += step
