"""The TokenEngine contract, as checks. Each takes a function that makes a fresh engine."""

from collections.abc import Callable, Sequence

import numpy as np

from ...core.specs import Array
from .engine import TokenEngine

Make = Callable[[], TokenEngine]

_PROMPT, _OUTPUT = [1, 5, 9, 3, 7, 2], [4, 8, 6, 1]


def _fresh(make: Make, prompt: Sequence[int], output: Sequence[int] = ()) -> Array:
    engine = make()
    engine.prefill(prompt)
    return engine.next_logits(output)


def _used(make: Make) -> TokenEngine:
    engine = make()
    engine.prefill(_PROMPT)
    for count in range(len(_OUTPUT) + 1):
        engine.next_logits(_OUTPUT[:count])
    return engine


def prefill_gives_the_length_and_logits_are_integers(make: Make) -> None:
    engine = make()
    assert engine.prefill(_PROMPT) == len(_PROMPT)
    logits = engine.next_logits([])
    assert (logits.dtype, logits.ndim) == (np.int32, 1)
    assert 0 <= engine.eos_token < len(logits)


def asking_again_changes_nothing(make: Make) -> None:
    np.testing.assert_array_equal(_used(make).next_logits(_OUTPUT), _fresh(make, _PROMPT, _OUTPUT))


def rollback_leaves_the_prompt_and_what_is_kept(make: Make) -> None:
    for keep in range(len(_OUTPUT) + 1):
        for more in ([], [2]):
            (engine := _used(make)).rollback(keep)
            output = _OUTPUT[:keep] + more
            np.testing.assert_array_equal(engine.next_logits(output), _fresh(make, _PROMPT, output))


def reset_forgets_everything(make: Make) -> None:
    (engine := _used(make)).reset_cache()
    assert engine.prefill([3, 3]) == 2
    np.testing.assert_array_equal(engine.next_logits([]), _fresh(make, [3, 3]))


def reuse_equals_reset_and_prefill(make: Make) -> None:
    whole = _PROMPT + _OUTPUT
    for context in (whole + [2, 2], whole, _PROMPT, _PROMPT[:3], [*_PROMPT[:3], 8, 8], [8]):  # noqa: RUF005
        expected = [_fresh(make, context, output) for output in ([], [5])]
        engine = _used(make)
        assert engine.prefill_reuse(context) == len(context)
        np.testing.assert_array_equal([engine.next_logits([]), engine.next_logits([5])], expected)


CHECKS: list[Callable[[Make], None]] = [
    prefill_gives_the_length_and_logits_are_integers,
    asking_again_changes_nothing,
    rollback_leaves_the_prompt_and_what_is_kept,
    reset_forgets_everything,
    reuse_equals_reset_and_prefill,
]
