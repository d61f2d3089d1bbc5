"""The token engine's contract. `motorpool.engine.text.conformance` is this contract as tests."""

import abc
from collections.abc import Sequence

import numpy as np

from ...core.specs import Array


class TokenEngine(abc.ABC):
    """One conversation's context: a prompt, and the tokens generated after it."""

    eos_token: int

    @abc.abstractmethod
    def prefill(self, tokens: Sequence[int]) -> int:
        """Appends to the context, all of which is then the prompt. Returns its length in cells."""

    @abc.abstractmethod
    def next_logits(self, committed: Sequence[int]) -> Array:
        """int32[vocabulary]: the logits after the prompt and these tokens, in thousandths.

        `committed` is all that has been generated. Only what is new of it is fed.
        """

    @abc.abstractmethod
    def rollback(self, keep: int) -> None:
        """Leaves exactly the prompt, and the first `keep` of the tokens committed so far."""

    @abc.abstractmethod
    def reset_cache(self) -> None:
        """Returns to the state before any prefill. The weights stay."""

    def prefill_reuse(self, full_context: Sequence[int]) -> int:
        """Makes this the prompt. It may keep a matching prefix, but the logits must be these."""
        self.reset_cache()
        return self.prefill(full_context)


class NullEngine(TokenEngine):
    """It has no weights and no state, and always ends at once."""

    def __init__(self, *, vocab_size: int = 16, eos_token: int = 0) -> None:
        self.eos_token, self._vocab_size = eos_token, vocab_size

    def prefill(self, tokens: Sequence[int]) -> int:
        return len(tokens)

    def next_logits(self, committed: Sequence[int]) -> Array:
        return np.where(np.arange(self._vocab_size) == self.eos_token, 0, -100_000).astype(np.int32)

    def rollback(self, keep: int) -> None:
        pass

    def reset_cache(self) -> None:
        pass
