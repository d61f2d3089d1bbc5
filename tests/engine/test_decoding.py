"""The token engine's contract, and the decode loop above it."""

import numpy as np
import pytest

from motorpool.engine.text import conformance
from motorpool.engine.text.engine import NullEngine, TokenEngine
from motorpool.engine.text.kv_engine import KvTokenEngine
from motorpool.engine.text.loop import Decoding, Guard, Output, generate
from motorpool.engine.text.sampling import Sampler

from ..support import checkpoints


class Counting(NullEngine):
    """It likes the next number best, then the one after, and so on up to 9, which ends it."""

    def __init__(self, broken=None):
        super().__init__(eos_token=9)
        self.broken, self.kept = broken, []

    def next_logits(self, committed):
        if self.broken == "logits" and len(committed) == 3:
            raise RuntimeError("broken")
        last = committed[-1] if committed else 0
        return (-1000 * ((np.arange(10) - last - 1) % 10)).astype(np.int32)

    def rollback(self, keep):
        if self.broken == "rollback":
            raise RuntimeError("broken")
        self.kept.append(keep)


def guarded(bad, engine=None, *, mask=None, **options):
    guard = Guard(
        score=lambda prompt, output: len(bad & {*prompt, *output}), limit=0, interval=2, **options
    )
    streamed = []
    output = generate(engine or Counting(), [0], Decoding(guard=guard, mask=mask), streamed.extend)
    assert streamed == output.tokens
    return output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_both_engines_conform(folder, check):
    check(NullEngine)
    check(lambda: KvTokenEngine(checkpoints.core(folder), 1))
    shared = checkpoints.core(folder)
    check(lambda: KvTokenEngine(shared, 1))


@pytest.mark.parametrize("method", ["rollback", "reset_cache"])
def test_an_engine_that_forgets_a_method_cannot_be_made(method):
    methods = {name: vars(NullEngine)[name] for name in TokenEngine.__abstractmethods__ - {method}}
    with pytest.raises(TypeError, match=method):
        type("Forgetful", (TokenEngine,), methods)()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Output([1, 2, 3, 4, 5, 6, 7, 8], "eos")),
        ({"max_tokens": 2}, Output([1, 2], "length")),
        ({"end_tokens": [3]}, Output([1, 2], "eos")),
        ({"stop": lambda tokens: tokens[-1] == 3}, Output([1, 2, 3], "stop")),
        ({"mask": lambda tokens: np.arange(10) % 3 == 0}, Output([3, 6], "eos")),
        ({"mask": lambda tokens: np.full(10, not tokens)}, Output([1], "no_legal_token")),
    ],
)
def test_what_ends_an_output(options, expected):
    assert generate(Counting(), [0], Decoding(**options)) == expected


def test_a_follow_up_turn_reuses_the_conversation(folder):
    engine, decoding = KvTokenEngine(checkpoints.core(folder), 1), Decoding(max_tokens=8)
    turn = [5, 6, 7, *generate(engine, [5, 6, 7], decoding).tokens, 8, 9]
    fresh = KvTokenEngine(checkpoints.core(folder), 1)
    assert generate(engine, turn, decoding) == generate(fresh, turn, decoding)
    assert engine.sequence.cached_cells == (10 if engine.core.decoding_is_exact else 3)


def test_a_breach_rolls_back_and_bans_the_token_after_the_checkpoint():
    engine = Counting()
    assert guarded({4}, engine) == Output([1, 2, 5, 6, 7, 8], "eos", rollbacks=2)
    assert engine.kept == [2, 2]


def test_the_last_tokens_are_checked_before_the_end():
    assert guarded({2, 8}) == Output([3, 4, 5, 6], "eos", rollbacks=4)


def test_a_guard_fails_closed():
    assert guarded({0}) == Output([], "unsafe_prompt")
    assert guarded({4}, budget=1) == Output([1, 2], "guard_spent", 1)
    assert guarded({4}, Counting("rollback")) == Output([1, 2], "failed", 1)
    assert guarded(set(), Counting("logits")) == Output([1, 2], "failed")
    only_counting = guarded({4}, mask=lambda tokens: np.arange(10) == len(tokens) + 1)
    assert only_counting == Output([1, 2], "no_legal_token", 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"milli_temperature": 500}, [4 / 38, 25 / 38, 9 / 38]),
        ({"top_k": 2}, [0, 0.625, 0.375]),
        ({"milli_top_p": 400}, [0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution(options, expected):
    logits = np.rint(np.log([0.2, 0.5, 0.3]) * 1000).astype(np.int32)
    sampler = Sampler(**{"milli_temperature": 1000, "seed": 7} | options)
    draws = [sampler.pick(logits, None, position) for position in range(4000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=3) / 4000, expected, atol=0.03)
