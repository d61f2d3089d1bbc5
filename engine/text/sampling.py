"""Picks a token from milli-logits, in integers alone, so that a seed means the same everywhere."""

from dataclasses import dataclass

import numpy as np

from ...core.hashing import mix
from ...core.specs import Array

# The weight of a token that is this many thousandths below the best. The last entry is 0.
_WEIGHTS = np.rint(2.0**32 * np.exp(-np.arange(23_000) / 1000)).astype(np.int64)


@dataclass(frozen=True, kw_only=True)
class Sampler:
    milli_temperature: int = 0
    """0 is greedy."""
    top_k: int | None = None
    milli_top_p: int = 1000
    seed: int = 0

    def pick(self, logits: Array, legal: Array | None, position: int) -> int | None:
        """None if no token is legal. The draw depends on the seed and the position alone."""
        if not self.milli_temperature:
            best = int(logits.argmax())
            if legal is None or legal[best]:
                return best
        tokens = np.arange(len(logits)) if legal is None else np.flatnonzero(legal)
        if not len(tokens):
            return None
        scores = logits if legal is None else logits[tokens]
        if not self.milli_temperature:
            return int(tokens[scores.argmax()])

        gaps = (scores.max().astype(np.int64) - scores) * 1000 // self.milli_temperature
        (possible,) = np.nonzero(gaps < len(_WEIGHTS))
        if self.top_k is not None or self.milli_top_p < 1000:
            possible = possible[np.argsort(gaps[possible], kind="stable")][: self.top_k]
        totals = _WEIGHTS[gaps[possible]].cumsum()
        enough = min(
            int(np.searchsorted(totals * 1000, totals[-1] * self.milli_top_p)), len(totals) - 1
        )
        (bits,) = mix(mix(np.array([self.seed], np.uint64)) + np.uint64(position)).tolist()
        return int(tokens[possible[np.searchsorted(totals, bits % int(totals[enough]), "right")]])
