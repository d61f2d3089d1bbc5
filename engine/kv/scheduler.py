"""Batches the work of many threads. Decode passes alternate with some prefill, or with a job.

The scheduler has no thread. Whichever caller finds the decoder idle runs the next pass for all.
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
from .cells import CellPath, CellTree
from .decoder import MAX_ROWS, Decoder, Row

PREFILL_CELLS = 128
"""How many cells are prefilled between two decode passes. A bidirectional block isn't split."""
_MAX_READ_CELLS = 2**15
"""A limit on a pass's rows times its longest row, since short rows are padded to the longest."""
_REJOIN_S = 0.005


class CancelledError(MotorpoolError):
    """The sequence was cancelled, and is as it was before the call."""


@dataclass(eq=False)
class Feed:
    """A segment to append to a path, or one decoded token."""

    path: CellPath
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
        return left if self.bidirectional else min(left, PREFILL_CELLS)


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
        """Tells the next pass not to wait for this thread. The caller holds the lock."""
        self._expected.discard(threading.get_ident())
        if not self._expected:
            self.lock.notify_all()

    def _lead(self) -> None:
        self._leading = True
        try:
            # The last pass's threads are sampling their next tokens. Waiting keeps the batch whole.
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
        if first is None or (decoding and self._prefilled >= PREFILL_CELLS):
            self._prefilled = 0
            self._advance(decoding, 1)
        elif isinstance(first, Job):
            self._prefilled += PREFILL_CELLS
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
    """`first`, and other prefills of the same length, up to PREFILL_CELLS in all."""
    distinct: dict[Hashable, Feed] = {}
    for feed in feeds:
        if not feed.decoding and feed.next_count == first.next_count:
            # Of two that would write the same cell, the second waits, and then finds it cached.
            tip, key = feed.path.tip, feed.keys[feed.done]
            distinct.setdefault(feed if key is None or key in tip.children else (tip, key), feed)
    return list(distinct.values())[: max(1, PREFILL_CELLS // first.next_count)]


def _skip_what_needs_no_pass(work: Feed | Job) -> None:
    if isinstance(work, Feed) and not work.finished:
        if work.cancelled.is_set():
            work.error = CancelledError("the sequence was cancelled")
        elif not work.decoding:
            _follow_cached(work)


def _follow_cached(feed: Feed) -> None:
    """Skips the cells that are cached by now. If logits are wanted, the last is always run."""
    step = len(feed.content) if feed.bidirectional else 1
    while (
        not feed.finished
        and feed.done + step + feed.wants_logits <= len(feed.content)
        and feed.path.follow(feed.keys[feed.done])
    ):
        feed.done += step
        feed.cached += step
