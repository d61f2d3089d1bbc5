"""Caches the tokens of text prefixes that end at a special token, such as a chat's earlier turns.

The rest of a text is encoded together with the special token before it, whose id is then dropped.
So whatever that token does to what follows, such as strip whitespace or stop a Metaspace prefix, it
still does.
"""

import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from theine_core import TlfuCore

from ...core.specs import Array
from .tokenizer import Tokenizer

_SLOTS = 4096
_BOUNDARY_BYTES = 200
_KEY_CHARS = 128


class CacheStatistics(NamedTuple):
    hits: int
    misses: int
    boundaries: int
    num_bytes: int


@dataclass(slots=True, eq=False)
class _Record:
    """A text up to its last boundary, which serves all its boundaries."""

    text: str
    ids: Array
    keys: list[int]
    slots: list[int]
    num_bytes: int


class PrefixCache:
    """`encode` always equals the plain tokenizer's. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, *, max_bytes: int = 2**26, min_chars: int = 1024
    ) -> None:
        """Texts under `min_chars` pass it by, since a lookup would cost more than it saves."""
        self._tokenizer, self._plain = tokenizer, tokenizer.encode
        self.on_hit: list[Callable[[], None]] = []
        self.on_miss: list[Callable[[], None]] = []
        # Tokens that are matched after normalisation are sought only between these.
        matched = {t.content: (i, t) for i, t in tokenizer.added.items() if not t.normalized}
        self._contents = sorted(matched, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._contents)))
        self._boundaries = {
            c: i for c, (i, t) in matched.items() if t.special and not t.single_word
        }
        self._boundary_ids = np.array([*self._boundaries.values()], np.int32)
        self._wrapping = self._find_wrapping()
        self._min_chars = min_chars if self._wrapping is not None else sys.maxsize

        # theine counts entries, not bytes, so a record takes as many slots as it weighs.
        self._num_slots = max(1, min(_SLOTS, max_bytes // 256))
        self._slot_bytes = max(1, max_bytes // self._num_slots)
        self._slot_ids = itertools.count(1)
        self._lock = threading.Lock()
        self._hits = self._misses = 0
        self.clear()

    def encode(self, text: str, *, wrap: bool = False) -> Array:
        if len(text) < self._min_chars:
            return self._plain(text, wrap=wrap)
        ids, hit = self._encode(text)
        with self._lock:
            self._hits, self._misses = self._hits + hit, self._misses + (not hit)
        for observer in self.on_hit if hit else self.on_miss:
            observer()
        before, after = self._wrapping if wrap and self._wrapping else ((), ())
        return (
            np.concatenate([before, ids, after], dtype=np.int32, casting="unsafe") if wrap else ids
        )

    def seed(self, texts: Iterable[str]) -> None:
        """Stores these, such as system prompts, without counting them as hits or misses."""
        for text in texts if self._wrapping is not None else ():
            self._encode(text)

    def clear(self) -> None:
        with self._lock:
            self._policy = TlfuCore(self._num_slots)
            self._index: dict[int, tuple[_Record, int]] = {}
            self._owners: dict[int, _Record] = {}
            self._num_bytes = 0

    def statistics(self) -> CacheStatistics:
        with self._lock:
            return CacheStatistics(self._hits, self._misses, len(self._index), self._num_bytes)

    def _encode(self, text: str) -> tuple[Array, bool]:
        for match in self._from_the_end(text):
            if (prefix := self._look_up(text, match.end())) is not None and self._is_clean_cut(
                text, match
            ):
                rest = self._plain(text[match.start() :])
                ids = np.concatenate([prefix[:-1], rest])
                if len(rest) and rest[0] == prefix[-1]:
                    self._store(text, ids, match.start(), len(prefix) - 1, only_deepest=True)
                    return ids, True
        ids = self._plain(text)
        self._store(text, ids, 0, 0, only_deepest=False)
        return ids, False

    def _from_the_end(self, text: str) -> Iterator[re.Match[str]]:
        """Likely boundaries, deepest first, without scanning more of the text than is needed."""
        stop, window = len(text), 1024
        while stop > 0:
            start = max(0, stop - window)
            found = self._pattern.finditer(text, start, stop + len(self._contents[0]))
            yield from reversed([m for m in found if m.start() < stop and m[0] in self._boundaries])
            stop, window = start, window * 4

    def _look_up(self, text: str, end: int) -> Array | None:
        with self._lock:
            record, count = self._index.get(_key(text, end), (None, 0))
            if record is None or not text.startswith(record.text[:end]):
                return None
            self._policy.access(record.slots)
            return record.ids[:count]

    def _is_clean_cut(self, text: str, match: re.Match[str]) -> bool:
        """Whether no token could begin before the cut and cross it, given what now follows."""
        starts = range(max(0, match.end() - len(self._contents[0]) + 1), match.end())
        found = (self._pattern.match(text, start) for start in starts)
        return all(other is None or other.end() <= match.end() for other in found)

    def _store(self, text: str, ids: Array, start: int, first: int, *, only_deepest: bool) -> None:
        """Stores boundaries of `text[start:]`, whose tokens are `ids[first:]`."""
        matches = [m for m in self._pattern.finditer(text, start) if m[0] in self._boundaries]
        places = first + np.flatnonzero((ids[first:, None] == self._boundary_ids).any(axis=1))
        # They differ where, say, the model itself emits a special token for what it doesn't know.
        if [self._boundaries[m[0]] for m in matches] != ids[places].tolist():
            return
        ends = [(m.end(), place + 1) for m, place in zip(matches, places.tolist(), strict=True)]
        if not (ends := ends[1:][-1:] if only_deepest else ends):
            return
        kept, keys = text[: ends[-1][0]], [_key(text, end) for end, _ in ends]
        num_bytes = sys.getsizeof(kept) + 4 * ends[-1][1] + _BOUNDARY_BYTES * len(ends)
        if (weight := -(-num_bytes // self._slot_bytes)) > self._num_slots:
            return
        with self._lock:
            slots = list(itertools.islice(self._slot_ids, weight))
            record = _Record(kept, ids[: ends[-1][1]].copy(), keys, slots, num_bytes)
            self._index.update(
                (key, (record, count)) for key, (_, count) in zip(keys, ends, strict=True)
            )
            self._owners.update(dict.fromkeys(slots, record))
            self._num_bytes += num_bytes
            for slot in self._policy.set([(slot, 0) for slot in slots]):
                if slot in self._owners:
                    self._evict(self._owners[slot])

    def _evict(self, record: _Record) -> None:
        self._num_bytes -= record.num_bytes
        for slot in record.slots:
            del self._owners[slot]
            self._policy.remove(slot)
        for key in record.keys:
            if key in self._index and self._index[key][0] is record:
                del self._index[key]

    def _find_wrapping(self) -> tuple[Array, Array] | None:
        """What the post-processor puts before and after a text. None makes the cache inert."""
        if not self._boundaries:
            return None
        probe = f"a {next(iter(self._boundaries))} b"
        bare, wrapped = self._plain(probe), self._plain(probe, wrap=True)
        for start in range(len(wrapped) - len(bare) + 1):
            if np.array_equal(wrapped[start : start + len(bare)], bare):
                return wrapped[:start], wrapped[start + len(bare) :]
        return None


def _key(text: str, end: int) -> int:
    """Only a way to find a record, whose text is then compared whole."""
    return hash((end, text[max(0, end - _KEY_CHARS) : end]))
