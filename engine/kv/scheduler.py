"""Batches the work of many threads: a pass of decode rows, then some prefill or a job, and again.

There is no thread of its own. Whichever caller finds the decoder idle runs the next pass, for all.
"""

import contextlib
import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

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

    @property
    def next_count(self) -> int:
        """How many cells its next pass writes."""
        left = len(self.content) - self.done
        return left if self.bidirectional else min(left, CHUNK_CELLS)


@dataclass(eq=False)
class Job:
    """One item for another model that works beside the decoder, such as a vision tower."""

    run: Callable[[Sequence[Any]], Sequence[Any]]
    item: Any
    max_rows: int

    finished: bool = False
    result: Any = None
    error: MotorpoolError | None = None
    thread: int = field(default_factory=threading.get_ident)


_Shares: TypeAlias = list[tuple[Feed, list[int]]]
"""The feeds of a pass, and the cells that each writes."""


class Scheduler:
    def __init__(self, decoder: Decoder, tree: CellTree) -> None:
        self._decoder, self._tree = decoder, tree
        self.lock = threading.Condition()
        """Guards the tree and every path."""
        self._waiting: list[Feed | Job] = []
        self._leading = False
        self._expected: set[int] = set()  # The threads that were batched in the last pass.
        self._prefilled = 0  # Cells, since the last pass that decoded.

    def run(self, feeds: Sequence[Feed | Job]) -> None:
        """Returns when each has finished or has an error."""
        with self.lock:
            for feed in feeds:
                _skip_what_needs_no_pass(feed)
            if all(feed.finished for feed in feeds):
                return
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
            self._next_pass()
        finally:
            self._leading = False
            self.lock.notify_all()

    def _next_pass(self) -> None:
        for work in self._waiting:
            _skip_what_needs_no_pass(work)
        due = [work for work in self._waiting if not work.finished]
        feeds = [work for work in due if isinstance(work, Feed)]
        decoding = [feed for feed in feeds if feed.decoding]
        first = next((work for work in due if isinstance(work, Job) or not work.decoding), None)
        if first is None or (decoding and self._prefilled >= CHUNK_CELLS):
            self._prefilled = 0
            self._advance(decoding, 1)
        elif isinstance(first, Job):
            self._prefilled += CHUNK_CELLS
            alike = [work for work in due if isinstance(work, Job) and work.run == first.run]
            self._run_jobs(alike[: first.max_rows])
        else:
            together = _prefilled_with(first, feeds)
            self._prefilled += first.next_count * len(together)
            self._advance(together, first.next_count)

    def _advance(self, feeds: list[Feed], count: int) -> None:
        """Runs as many of the feeds as make one pass, for `count` cells each."""
        shares: _Shares = []
        longest = 0
        for feed in feeds[:MAX_ROWS]:
            longest = max(longest, len(feed.path.cells))
            if shares and longest * (len(shares) + 1) > _MAX_READ_CELLS:
                break
            try:
                shares.append((feed, feed.path.take(count)))
            except MotorpoolError as error:
                feed.error = error
        if shares:
            self._hand_out(shares, self._forward(shares))

    def _run_jobs(self, jobs: list[Job]) -> None:
        try:
            with self._unlocked():
                results = jobs[0].run([job.item for job in jobs])
            for job, result in zip(jobs, results, strict=True):
                job.result = result
        except Exception as error:
            for job in jobs:
                job.error = as_error(error)
        for job in jobs:
            job.finished = True
        if len(jobs) > 1:
            self._expected.update(job.thread for job in jobs)

    def _forward(self, shares: _Shares) -> Array | MotorpoolError:
        rows: list[Row] = []
        for feed, cells in shares:
            span = slice(feed.done, feed.done + len(cells))
            content = feed.content[span]
            embeddings = self._decoder.embed(content) if content.ndim == 1 else content
            table = np.array(feed.path.cells + cells)
            rows.append(Row(embeddings, feed.positions[:, span], table, feed.bidirectional))
        try:
            with self._unlocked():
                return self._decoder.run(rows, decoding=shares[0][0].decoding)
        except Exception as error:
            return as_error(error)
        except BaseException:  # Ctrl-C. The other callers' feeds run again.
            for feed, cells in shares:
                self._tree.put_back(cells)
                feed.path.reserve(feed.path.reserved + min(len(cells), self._tree.num_available))
            raise

    @contextlib.contextmanager
    def _unlocked(self) -> Generator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def _hand_out(self, shares: _Shares, logits: Array | MotorpoolError) -> None:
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
            if feed.decoding or (feed.finished and len(shares) > 1):
                self._expected.add(feed.thread)


def _prefilled_with(first: Feed, feeds: list[Feed]) -> list[Feed]:
    """The first, and other short prefills of its length, up to a chunk in all."""
    distinct: dict[Hashable, Feed] = {}
    for feed in feeds:
        if not feed.decoding and feed.next_count == first.next_count:
            # Of two that would write the same cell, the second waits, and then finds it cached.
            tip, key = feed.path.tip, feed.keys[feed.done]
            distinct.setdefault(feed if key is None or key in tip.children else (tip, key), feed)
    return list(distinct.values())[: max(1, CHUNK_CELLS // first.next_count)]


def _skip_what_needs_no_pass(work: Feed | Job) -> None:
    if isinstance(work, Feed) and not work.finished:
        if work.cancelled.is_set():
            work.error = CancelledError("the sequence was cancelled")
        elif not work.decoding:
            _follow_cached(work)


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
