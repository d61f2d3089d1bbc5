"""The decode loop, over any TokenEngine."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from ...core.specs import Array
from .engine import TokenEngine
from .sampling import Sampler

log = logging.getLogger(__name__)

Finish: TypeAlias = Literal[
    "eos", "stop", "length", "no_legal_token", "unsafe_prompt", "guard_spent", "failed"
]


@dataclass(frozen=True, kw_only=True)
class Guard:
    score: Callable[[Sequence[int], Sequence[int]], int]
    """Scores the prompt and the output so far. The output is empty for the prompt's own check."""
    limit: int
    """A higher score is a breach."""
    interval: int = 8
    """Tokens between two checks."""
    budget: int = 8
    """Rollbacks allowed."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_tokens: int = 256
    sampler: Sampler = field(default_factory=Sampler)
    end_tokens: Collection[int] = ()
    """More tokens that end the output, as `eos_token` does. They aren't part of it."""
    stop: Callable[[Sequence[int]], bool] | None = None
    """Whether the output so far is complete."""
    mask: Callable[[Sequence[int]], Array] | None = None
    """bool[vocabulary]: the tokens that may follow the output so far."""
    guard: Guard | None = None


@dataclass(frozen=True)
class Output:
    tokens: list[int]
    finish: Finish
    rollbacks: int = 0


def generate(
    engine: TokenEngine,
    prompt: Sequence[int] | None,
    decoding: Decoding,
    on_tokens: Callable[[Sequence[int]], None] = lambda tokens: None,
) -> Output:
    """Continues a prompt. For a follow-up turn, pass the whole conversation to the same engine.
    With None, it continues what the engine has prefilled, and a guard sees an empty prompt.

    `on_tokens` gets the output piece by piece. With a guard it gets only what has been checked, and
    a failure of the engine or the guard ends the output there; without one, a failure is raised.
    """
    run = _Run(engine, prompt, decoding, on_tokens)
    try:
        finish = run.to_the_end()
    except Exception:
        if decoding.guard is None:
            raise
        log.exception("a guarded generation failed")
        finish = "failed"
    return Output(run.tokens[: run.safe], finish, run.rollbacks)


class _Run:
    def __init__(
        self,
        engine: TokenEngine,
        prompt: Sequence[int] | None,
        decoding: Decoding,
        on_tokens: Callable[[Sequence[int]], None],
    ) -> None:
        self._engine, self._prompt, self._decoding, self._on_tokens = (
            engine,
            prompt,
            decoding,
            on_tokens,
        )
        self._ends = {engine.eos_token, *decoding.end_tokens}
        self.tokens: list[int] = []
        self.safe = 0
        """How many tokens have been checked and handed out. A rollback returns to here."""
        self._banned: list[int] = []  # Tokens that were rolled back at position `safe`.
        self.rollbacks = 0

    def to_the_end(self) -> Finish:
        guard = self._decoding.guard
        if guard is not None and self._breaches(guard):
            return "unsafe_prompt"
        if self._prompt is not None:
            self._engine.prefill_reuse(self._prompt)
        while True:
            finish = self._extend()
            unchecked = len(self.tokens) - self.safe
            if guard is not None:
                if finish == "no_legal_token":
                    return finish
                if finish is None and unchecked < guard.interval:
                    continue
                if unchecked and self._breaches(guard):
                    if self.rollbacks >= guard.budget:
                        return "guard_spent"
                    self._roll_back()
                    continue
            if unchecked:
                start, self.safe, self._banned = self.safe, len(self.tokens), []
                self._on_tokens(self.tokens[start:])
            if finish is not None:
                return finish

    def _extend(self) -> Finish | None:
        """Adds a token, unless the output has ended."""
        decoding, tokens = self._decoding, self.tokens
        if len(tokens) >= decoding.max_tokens:
            return "length"
        logits = self._engine.next_logits(tokens)
        legal = None if decoding.mask is None else np.array(decoding.mask(tokens), bool)
        if self._banned and len(tokens) == self.safe:
            legal = np.ones(len(logits), bool) if legal is None else legal
            legal[self._banned] = False
        token = decoding.sampler.pick(logits, legal, len(tokens))
        if token is None or token in self._ends:
            return "no_legal_token" if token is None else "eos"
        tokens.append(token)
        return "stop" if decoding.stop is not None and decoding.stop(tokens) else None

    def _breaches(self, guard: Guard) -> bool:
        return (
            not guard.score(() if self._prompt is None else self._prompt, tuple(self.tokens))
            <= guard.limit
        )

    def _roll_back(self) -> None:
        self._banned.append(self.tokens[self.safe])
        del self.tokens[self.safe :]
        self.rollbacks += 1
        self._engine.rollback(self.safe)
