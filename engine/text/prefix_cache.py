"""Caches the tokens of text prefixes that end at a special token, such as a chat's earlier turns.

The rest of a text is encoded together with the special token before it, whose id is then dropped.
So whatever that token does to what follows, such as strip whitespace or stop a Metaspace prefix, it
still does.
"""

import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from theine_core import TlfuCore

from ...core.specs import Array
from .tokenizer import Tokenizer

_MAX_ENTRIES = 1024
_BOUNDARY_BYTES = 200
_KEY_CHARS = 128


class CacheStatistics(NamedTuple):
    hits: int
    misses: int
    boundaries: int
    num_bytes: int


@dataclass(slots=True, eq=False)
class _Record:
    """A text and its tokens, shared with the caller, which serve all its boundaries."""

    text: str
    ids: Array
    keys: list[int]
    entries: list[int]
    num_bytes: int


class PrefixCache:
    """`encode` equals the plain tokenizer's, but may be read-only. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, *, max_bytes: int = 2**26, min_chars: int = 1024
    ) -> None:
        """Texts under `min_chars` bypass the cache, as a lookup would cost more than it saves."""
        self._tokenizer, self._plain = tokenizer, tokenizer.encode
        self.on_hit: list[Callable[[], None]] = []
        self.on_miss: list[Callable[[], None]] = []
        # Tokens that are matched after normalisation are sought only between these.
        matched = {t.content: (i, t) for i, t in tokenizer.added.items() if not t.normalized}
        contents = sorted(matched, key=len, reverse=True)
        self._longest = max(map(len, contents), default=0)
        self._pattern = re.compile("|".join(map(re.escape, contents)))
        self._boundaries = {
            c: i for c, (i, t) in matched.items() if t.special and not t.single_word
        }
        self._is_boundary = np.zeros(max(self._boundaries.values(), default=0) + 2, bool)
        self._is_boundary[[*self._boundaries.values()]] = True
        self._wrapping = self._find_wrapping()
        self._min_chars = min_chars if self._wrapping is not None else sys.maxsize

        # theine counts entries, not bytes, so a record takes entries in proportion to its size.
        self._num_entries = max(1, min(_MAX_ENTRIES, max_bytes // 256))
        self._entry_bytes = max(1, max_bytes // self._num_entries)
        self._entry_ids = itertools.count(1)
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
            self._policy = TlfuCore(self._num_entries)
            self._index: dict[int, tuple[_Record, int]] = {}
            self._owners: dict[int, _Record] = {}
            self._num_bytes = 0

    def statistics(self) -> CacheStatistics:
        with self._lock:
            return CacheStatistics(self._hits, self._misses, len(self._index), self._num_bytes)

    def _encode(self, text: str) -> tuple[Array, bool]:
        with self._lock:
            found = self._deepest_hit(text)
        if found is not None:
            match, prefix = found
            rest = self._plain(text[match.start() :])
            if len(rest) and rest[0] == prefix[-1]:
                ids = np.concatenate([prefix[:-1], rest])
                self._store(
                    text, ids, self._ends(text, match.start(), ids, len(prefix) - 1)[1:][-1:]
                )
                return ids, True
        ids = self._plain(text)
        self._store(text, ids, self._ends(text, 0, ids, 0))
        return ids, False

    def _deepest_hit(self, text: str) -> tuple[re.Match[str], Array] | None:
        """The longest cached prefix: its last special token, and its ids. It scans from the end."""
        stop, window = len(text), 1024
        while stop > 0:
            start = max(0, stop - window)
            for match in reversed([*self._pattern.finditer(text, start, stop + self._longest)]):
                end = match.end()
                record, count = self._index.get(_key(text, end), (None, 0))
                if (
                    record is not None
                    and (text.startswith(record.text) or text.startswith(record.text[:end]))
                    and self._is_clean_cut(text, end)
                ):
                    self._policy.access(record.entries)
                    return match, record.ids[:count]
            stop, window = start, window * 4
        return None

    def _is_clean_cut(self, text: str, end: int) -> bool:
        """Whether no token could begin before the cut and cross it, given what now follows."""
        start, stop = max(0, end - self._longest), end + self._longest
        while (other := self._pattern.search(text, start, stop)) and other.start() < end:
            if other.end() > end:
                return False
            start = other.start() + 1
        return True

    def _ends(self, text: str, start: int, ids: Array, first: int) -> list[tuple[int, int]]:
        """The end of each special token in `text[start:]`, whose tokens are `ids[first:]`, as an
        offset in characters and one in tokens.
        """
        matches = [m for m in self._pattern.finditer(text, start) if m[0] in self._boundaries]
        rest = ids[first:]
        (places,) = self._is_boundary.take(rest, mode="clip").nonzero()
        # They differ where, say, the model itself emits a special token for what it doesn't know.
        if [self._boundaries[m[0]] for m in matches] != rest[places].tolist():
            return []
        return [(m.end(), first + i + 1) for m, i in zip(matches, places.tolist(), strict=True)]

    def _store(self, text: str, ids: Array, ends: list[tuple[int, int]]) -> None:
        num_bytes = sys.getsizeof(text) + ids.nbytes + _BOUNDARY_BYTES * len(ends)
        if not ends or (weight := -(-num_bytes // self._entry_bytes)) > self._num_entries:
            return
        ids.flags.writeable = False
        with self._lock:
            entries = list(itertools.islice(self._entry_ids, weight))
            record = _Record(text, ids, [], entries, num_bytes)
            for end, count in ends:
                record.keys.append(key := _key(text, end))
                self._index[key] = record, count
            self._owners.update(dict.fromkeys(entries, record))
            self._num_bytes += num_bytes
            for entry in self._policy.set([(entry, 0) for entry in entries]):
                if entry in self._owners:
                    self._evict(self._owners[entry])

    def _evict(self, record: _Record) -> None:
        self._num_bytes -= record.num_bytes
        for entry in record.entries:
            del self._owners[entry]
            self._policy.remove(entry)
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
    """A hash for finding a prefix's record. A hit is confirmed by comparing the whole text."""
    return hash((end, text[max(0, end - _KEY_CHARS) : end]))
