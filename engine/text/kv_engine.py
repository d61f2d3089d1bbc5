"""The token engine on the KV core. Engines on one core share its prefixes and its batches."""

from collections.abc import Sequence

import numpy as np

from ...core.errors import InvalidInputError, OverloadedError
from ...core.specs import Array
from ..kv import KvCore, Segments, SegmentSource, Text
from .engine import TokenEngine


class KvTokenEngine(TokenEngine):
    def __init__(
        self, core: KvCore, eos_token: int, *, decode_cells: int = 0, reuse: bool = True
    ) -> None:
        """Each prefill also reserves `decode_cells`, so that decoding that far can't be refused."""
        self.core, self.eos_token, self._decode_cells = core, eos_token, decode_cells
        self._reuse, self.sequence = reuse, core.sequence(reuse=reuse)
        self._prompt_cells = 0
        self._prompt_logits: Array | None = None
        self._fed: list[int] = []

    def prefill(self, tokens: Sequence[int]) -> int:
        return self.prefill_segments(Segments(Text(tokens)))

    def prefill_segments(self, source: SegmentSource) -> int:
        """As `prefill`, for a prompt that may have embeddings in it."""
        self._prompt_cells = self.sequence.prefill(source, decode_cells=self._decode_cells)
        self._prompt_logits, self._fed = self.sequence.logits, []
        return self._prompt_cells

    def prefill_reuse(self, full_context: Sequence[int]) -> int:
        """The core finds the longest prefix that it has, this engine's or any other's."""
        before = self.sequence
        if not len(before):
            return self.prefill(full_context)
        self.sequence = self.core.sequence(reuse=self._reuse)
        try:
            length = self.prefill(full_context)
        except BaseException as error:
            self.sequence = before
            if not isinstance(error, OverloadedError):
                raise
            return super().prefill_reuse(full_context)  # The old context's room may be enough.
        before.close()
        return length

    def next_logits(self, committed: Sequence[int]) -> Array:
        if self._prompt_logits is None:
            raise InvalidInputError("there are no logits before a prefill")
        tokens = list(committed)
        if tokens[: len(self._fed)] != self._fed:
            pairs = enumerate(zip(tokens, self._fed, strict=False))
            self.rollback(next((i for i, (a, b) in pairs if a != b), len(tokens)))
        if self.sequence.logits is None and len(tokens) == len(self._fed):
            self.rollback(len(tokens) - 1)  # Its logits weren't kept, so the last token runs again.
        for token in tokens[len(self._fed) :]:
            self.sequence.decode(token)
            self._fed.append(token)
        assert self.sequence.logits is not None
        return np.rint(self.sequence.logits * 1000).astype(np.int32)

    def rollback(self, keep: int) -> None:
        if not 0 <= keep <= len(self._fed):
            raise InvalidInputError(
                f"{len(self._fed)} tokens are committed, so {keep} can't be kept"
            )
        if keep < len(self._fed):
            logits = None if keep else self._prompt_logits
            self.sequence.truncate(self._prompt_cells + keep, logits=logits)
            del self._fed[keep:]

    def reset_cache(self) -> None:
        self.sequence.close()
        self._prompt_cells, self._prompt_logits, self._fed = 0, None, []
