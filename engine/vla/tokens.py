"""The head that decodes its actions as tokens, within the declared limits."""

from collections.abc import Sequence

import numpy as np

from ...adapters.bundle import manifest
from ...adapters.bundle.statistics import Statistics
from ...adapters.chain import Chain
from ...core.errors import BrokenReplyError, PolicyError
from ...core.specs import Array, Tensors
from ..text.kv_engine import KvTokenEngine
from ..text.loop import Decoding, Guard, generate
from ..text.model import LanguageModel
from .codes import Parsed, make_code
from .forward import Head, Preview

_FAILURES = {
    "guard_spent": "the actions stay outside [guard]'s limits after {} rollbacks, its budget",
    "no_legal_token": "no action that the model can give is within [guard]'s limits",
}


class TokenHead(Head):
    def __init__(self, declared: manifest.Tokens, model: LanguageModel) -> None:
        shape = model.core.decoder.architecture
        if not shape.has_head:
            raise PolicyError("tokens: this model gives no logits")
        self.shape, self.inputs = (declared.frames, declared.size), {}
        count = declared.frames * declared.size
        self._code = make_code(declared, count, model.tokenizer, shape.vocab_size, "tokens")
        # Scans the vocabulary now, so that a tokenizer without digits fails at load.
        self._code.legal([])
        self.decode_cells = self._code.max_tokens
        self._limits: _Limits | None = None

    def guard(self, declared: manifest.Guard, action_size: int) -> None:
        """Limits the final actions, which have `action_size` values, from now on."""
        self._limits = _Limits(declared, action_size)

    def chunk(self, engine: KvTokenEngine, inputs: Tensors, preview: Preview) -> tuple[Array, int]:
        code, limits, no_end_at = self._code, self._limits, set[int]()

        def breaches(prompt: Sequence[int], tokens: Sequence[int]) -> int:
            if limits is None or not tokens:
                return False
            parsed = code.read(tokens)
            if parsed.ended:  # If this terminator is rolled back, any other would be too.
                no_end_at.add(len(tokens) - 1)
            return not limits.allow(*map(preview, self._ends(parsed)))

        decoding = Decoding(
            max_tokens=code.max_tokens,
            stop=code.complete,
            mask=lambda tokens: code.legal(tokens, may_end=len(tokens) not in no_end_at),
            guard=limits and Guard(score=breaches, limit=0, interval=1, budget=limits.budget),
        )
        output = generate(engine, None, decoding)
        if output.finish != "stop":
            why = _FAILURES.get(output.finish, "decoding failed; the server's log says why")
            raise BrokenReplyError(why.format(output.rollbacks))
        return code.values[code.read(output.tokens).settled].reshape(self.shape), len(output.tokens)

    def _ends(self, parsed: Parsed) -> Array:
        """[2, n, frames, size]: the chunks for the n ways to finish the value in progress, with all
        later values at the bottom of the range, and then at the top.
        """
        (settled, possible, _), values = parsed, self._code.values
        ways = 1 if possible is None else len(possible)
        ends = np.empty((2, ways, self._code.count), np.float32)
        ends[:] = values[[0, -1], None, None]
        ends[..., : len(settled)] = values[settled]
        if possible is not None:
            ends[..., len(settled)] = values[possible]
        return ends.reshape(2, ways, *self.shape)


class _Limits:
    def __init__(self, declared: manifest.Guard, size: int) -> None:
        chain, self.budget = Chain(size, "guard", Statistics(None)), declared.budget
        self._low, self._high, self._max_change = (
            # Actions are float32, so a limit of 0.1 must allow the action 0.1.
            chain.vector(key, getattr(declared, key), infinite=True).astype(np.float32)
            for key in ("low", "high", "max_change")
        )
        if not ((self._low <= self._high) & (self._max_change >= 0)).all():
            raise PolicyError("guard: expected low <= high, and a max_change of 0 or more")

    def allow(self, actions: Array, others: Array) -> bool:
        """Whether any of some [n, frames, size] chunks is within limits. Values that differ in
        `others` aren't decided yet, and so breach nothing.
        """
        decided = np.where(actions == others, actions, np.nan)
        outside = (decided < self._low) | (decided > self._high)
        outside[:, 1:] |= np.abs(np.diff(decided, axis=1)) > self._max_change
        return not outside.any(axis=(1, 2)).all()
