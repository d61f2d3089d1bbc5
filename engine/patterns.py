"""Tells noise from memory, in answers to one observation that differ from call to call."""

import numpy as np

from ..core.specs import Array

_SHUFFLES, _SHUFFLES_AT_ONCE = 20_000, 100


def has_pattern(answers: Array, *, period: int) -> bool:
    """Whether the order of the answers, [calls, values], matters. It doesn't for noise.

    Calls that are `period` apart came after the same observations, so memory correlates their
    answers. A counter or a queue does so at some other lag. This is a permutation test on the
    autocorrelation, which takes noise for a pattern once in 20,000 times.
    """
    count, spread = len(answers), answers.std(axis=0)
    scores = (answers - answers.mean(axis=0)) / np.where(spread > 0, spread, 1)
    likeness = (scores @ scores.T).astype(np.float32)
    # The pairs of calls that are 1 apart, then those that are 2 apart, and so on.
    num_pairs = count - np.arange(1, count // 2 + 1)
    earlier = np.concatenate([np.arange(n) for n in num_pairs])
    later = earlier + np.repeat(count - num_pairs, num_pairs)
    whole_periods = slice(period - 1, None, period)

    def strength(orders: Array) -> Array:
        """For each order of the answers, the strongest autocorrelation at any lag."""
        pairs = likeness.take((count * orders).take(earlier, axis=1) + orders.take(later, axis=1))
        sums = np.add.reduceat(pairs, num_pairs.cumsum() - num_pairs, axis=1)
        periodic = sums[:, whole_periods].sum(axis=1) / np.sqrt(num_pairs[whole_periods].sum())
        return np.maximum(np.abs(sums / np.sqrt(num_pairs)).max(axis=1), periodic)

    in_order = np.tile(np.arange(count), (_SHUFFLES_AT_ONCE, 1))
    # A shuffle that ties with it must count, however its sum is rounded.
    observed, rng = strength(in_order[:1])[0] * (1 - 1e-4), np.random.default_rng(0)
    return all(
        strength(rng.permuted(in_order, axis=1)).max() < observed
        for _ in range(_SHUFFLES // _SHUFFLES_AT_ONCE)
    )
