"""Values as tokens, and back: one token for each bin, or whole numbers written out as text."""

import abc
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...adapters.bundle import manifest
from ...core.errors import PolicyError
from ...core.specs import Array
from ..kv import Text
from ..text.tokenizer import Tokenizer


class Parsed(NamedTuple):
    """The tokens generated so far, parsed into the levels of values."""

    settled: list[int]
    possible: Array | None = None
    """The levels that the next value may still have, if its digits have begun."""
    ended: bool = False
    """The last token is a terminator, not part of a value."""


class Code(abc.ABC):
    """`count` values, each at one of several levels that are evenly spaced over a range."""

    max_tokens: int

    def __init__(self, declared: manifest.Code, num_levels: int, count: int) -> None:
        self.count = count
        self.values = np.linspace(*declared.range, num_levels)
        """The value of each level."""

    def nearest(self, values: Array) -> Array:
        """The level of each value. Those outside the range take its ends."""
        low, high = self.values[[0, -1]]
        shares = (np.clip(values, low, high) - low) / (high - low)
        return np.rint(shares * (len(self.values) - 1)).astype(np.int64)

    def complete(self, tokens: Sequence[int]) -> bool:
        return len(self.read(tokens).settled) == self.count

    @abc.abstractmethod
    def write(self, values: Array) -> str | Text: ...

    @abc.abstractmethod
    def legal(self, tokens: Sequence[int], *, may_end: bool = True) -> Array:
        """bool[vocabulary]: what may follow, so that the output can always be completed."""

    @abc.abstractmethod
    def read(self, tokens: Sequence[int]) -> Parsed:
        """Parses tokens, each of which `legal` allowed."""


def make_code(
    declared: manifest.Code, count: int, tokenizer: Tokenizer, vocab_size: int, where: str
) -> Code:
    if not -np.inf < declared.range[0] < declared.range[1] < np.inf:
        raise PolicyError(f"{where}.range: expected [low, high], such as [-1, 1]")
    if declared.numbers is not None and declared.bins is None:
        return _Numbers(declared, declared.numbers, count, tokenizer, vocab_size)
    if declared.bins is None or declared.numbers is not None:
        raise PolicyError(f"{where}: give either bins = [first token, last token], or numbers = N")
    if declared.given("separator"):
        raise PolicyError(f"{where}: separator does nothing without numbers")
    if declared.bins[0] == declared.bins[1] or max(declared.bins) >= vocab_size:
        raise PolicyError(f"{where}.bins: expected two different tokens, below {vocab_size}")
    return _Bins(declared, *declared.bins, count, vocab_size)


class _Bins(Code):
    def __init__(
        self, declared: manifest.Code, first: int, last: int, count: int, vocab_size: int
    ) -> None:
        super().__init__(declared, abs(last - first) + 1, count)
        self.max_tokens, self._first, self._direction = count, first, 1 if last > first else -1
        self._legal = np.zeros(vocab_size, bool)
        self._legal[min(first, last) : max(first, last) + 1] = True

    def write(self, values: Array) -> Text:
        return Text(self._first + self._direction * self.nearest(values))

    def legal(self, tokens: Sequence[int], *, may_end: bool = True) -> Array:
        return self._legal

    def read(self, tokens: Sequence[int]) -> Parsed:
        return Parsed([abs(token - self._first) for token in tokens])


class _Numbers(Code):
    """Such as "12 0 1000", perhaps after a space. The last number ends at any token that doesn't
    begin with a digit, since models are trained to end with many things.
    """

    def __init__(
        self, declared: manifest.Code, most: int, count: int, tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        super().__init__(declared, most + 1, count)
        self._separator, self._most = declared.separator, most
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._levels = {str(level): level for level in range(most + 1)}
        self.max_tokens = 1 + count * (len(str(most)) + len(self._separator))
        self._followers = functools.lru_cache(2**16)(self._find_followers)

    def write(self, values: Array) -> str:
        return self._separator.join(map(str, self.nearest(values).tolist()))

    def legal(self, tokens: Sequence[int], *, may_end: bool = True) -> Array:
        *before, last = self._text(tokens).split(self._separator)
        left = self.count - len(before)
        _, endings = self._vocabulary
        legal = (
            endings.copy() if may_end and left == 1 and last else np.zeros(self._vocab_size, bool)
        )
        legal[self._followers(last, left, not tokens)] = True
        return legal

    def read(self, tokens: Sequence[int]) -> Parsed:
        # Until the last number has a digit, a token such as " 7" begins it rather than ends it.
        *before, last = self._text(tokens[:-1]).split(self._separator)
        ended = len(before) == self.count - 1 and last and self._vocabulary[1][tokens[-1]]
        *before, last = self._text(tokens[:-1] if ended else tokens).split(self._separator)
        settled, digits = [*map(int, before)], last.rstrip(self._separator)
        if not digits:
            return Parsed(settled)
        possible = self._beginning_with(int(digits))
        if ended or digits != last or len(possible) == 1:
            return Parsed([*settled, int(digits)], ended=bool(ended))
        return Parsed(settled, possible)

    @functools.cached_property
    def _vocabulary(self) -> tuple[dict[int, str], Array]:
        """The text of each token that an output can have, and a mask of those that end one."""
        # After another token, since a tokenizer may drop the space that begins a text.
        anchor = self._tokenizer.encode("0").tolist()
        skipped = len(self._tokenizer.decode(anchor))
        texts = [self._tokenizer.decode([*anchor, t])[skipped:] for t in range(self._vocab_size)]
        alphabet = {*"0123456789 ", *self._separator}
        pieces = {token: text for token, text in enumerate(texts) if text and alphabet >= {*text}}
        if lacking := {*"0123456789", *self._separator} - {*pieces.values()}:
            raise PolicyError(f"tokens.numbers: the tokenizer has no token for {min(lacking)!r}")
        return pieces, np.array([re.match("[0-9]", text) is None for text in texts])

    def _text(self, tokens: Sequence[int]) -> str:
        pieces, _ = self._vocabulary
        return "".join([pieces[token] for token in tokens]).removeprefix(" ")

    def _find_followers(self, last: str, left: int, first: bool) -> list[int]:
        """The tokens that can follow the text since the last separator, with `left` numbers due."""
        pieces, _ = self._vocabulary
        return [
            token
            for token, text in pieces.items()
            if self._can_begin(text.removeprefix(" ") if first else last + text, left)
        ]

    def _can_begin(self, text: str, count: int) -> bool:
        *before, last = text.split(self._separator)
        digits = last.rstrip(self._separator)
        parting = last[len(digits) :]
        return (
            len(before) + bool(parting) < count
            and self._separator.startswith(parting)
            and all(number in self._levels for number in [*before, *[digits] * bool(last)])
        )

    def _beginning_with(self, number: int) -> Array:
        spans, width = [np.array([number])], 10
        while 0 < number * width <= self._most:
            spans.append(np.arange(number * width, min((number + 1) * width, self._most + 1)))
            width *= 10
        return np.concatenate(spans)
