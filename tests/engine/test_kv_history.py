"""Whatever a pool has been through, the logits are those of a prefill into an empty one."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from motorpool.core.errors import OverloadedError, TooLargeError
from motorpool.engine.kv import KvCore, Segments, Text
from motorpool.engine.kv.scheduler import CancelledError
from motorpool.engine.text.kv_engine import KvTokenEngine

from ..support import checkpoints

CAPACITY = 72
token = st.integers(2, 4)  # So few that prefixes often match.
tokens = st.lists(token, min_size=1, max_size=20)
any_chat = st.integers(0, 59)
with_chats = precondition(lambda self: self.chats)


@dataclass
class Chat:
    engine: KvTokenEngine
    prompt: list
    output: list


class History(RuleBasedStateMachine):
    def __init__(self, decoder, judge):
        super().__init__()
        self.core, self.judge, self.chats = KvCore(decoder), judge, []

    def pick(self, index):
        return self.chats[index % len(self.chats)]

    def alone(self, prompt, output):
        engine = KvTokenEngine(KvCore(self.judge), 1)
        engine.prefill(prompt)
        return engine.next_logits(output)

    def check(self, chat):
        with contextlib.suppress(OverloadedError):
            logits = chat.engine.next_logits(chat.output)
            np.testing.assert_array_equal(logits, self.alone(chat.prompt, chat.output))

    @rule(prompt=tokens, decode_cells=st.integers(0, 4))
    def prefill(self, prompt, decode_cells):
        engine, before = KvTokenEngine(self.core, 1, decode_cells=decode_cells), self.occupancy()
        try:
            engine.prefill(prompt)
        except OverloadedError:
            assert self.occupancy() == before
        else:
            self.chats.append(Chat(engine, prompt, []))
            self.check(self.chats[-1])

    @with_chats
    @rule(index=any_chat, more=st.lists(token, min_size=1, max_size=4))
    def decode(self, index, more):
        chat = self.pick(index)
        with contextlib.suppress(OverloadedError, TooLargeError):
            for one in more:
                chat.engine.next_logits([*chat.output, one])
                chat.output.append(one)
        self.check(chat)

    @with_chats
    @rule(index=any_chat, keep=st.integers(0, 8))
    def rollback(self, index, keep):
        chat = self.pick(index)
        del chat.output[keep:]
        chat.engine.rollback(len(chat.output))
        assert len(chat.engine.sequence) == len(chat.prompt) + len(chat.output)
        self.check(chat)

    @with_chats
    @rule(picks=st.lists(st.tuples(any_chat, token), min_size=1, max_size=5))
    def fork_and_decode_in_one_batch(self, picks):
        chats, chosen = [self.pick(index) for index, _ in picks], [one for _, one in picks]
        with contextlib.ExitStack() as stack, contextlib.suppress(OverloadedError, TooLargeError):
            forks = [stack.enter_context(chat.engine.sequence.fork()) for chat in chats]
            self.core.decode(forks, chosen)
            for chat, fork, one in zip(chats, forks, chosen, strict=True):
                expected = self.alone(chat.prompt, [*chat.output, one])
                np.testing.assert_array_equal(np.rint(fork.logits * 1000), expected)

    @with_chats
    @rule(index=any_chat, source=any_chat, keep=st.integers(0, 40), more=tokens)
    def reuse(self, index, source, keep, more):
        chat, other = self.pick(index), self.pick(source)
        context = (other.prompt + other.output)[:keep] + more
        try:
            assert chat.engine.prefill_reuse(context) == len(context)
        except OverloadedError:
            self.end(index)
        else:
            chat.prompt, chat.output = context, []
            self.check(chat)

    @with_chats
    @rule(index=any_chat, first=tokens)
    def cancel_midway(self, index, first):
        source = Segments(Text(first, input="first"), Text([2]))
        with self.pick(index).engine.sequence.fork() as fork:
            length = len(fork)
            with pytest.raises((CancelledError, OverloadedError, TooLargeError)):
                fork.prefill(source, on_progress=lambda *_: fork.cancel())
            assert len(fork) == length

    @with_chats
    @rule(index=any_chat)
    def end(self, index):
        self.chats.pop(index % len(self.chats)).engine.reset_cache()

    @rule(filler=st.integers(5, 9))
    def evict_everything_unused(self, filler):
        if room := self.core.tree.num_available:
            with self.core.sequence() as sequence:
                sequence.prefill(Segments(Text([filler] * room)))

    def occupancy(self):
        return self.core.occupancy()

    @invariant()
    def every_cell_is_counted_once(self):
        free, live, unused, reserved = self.occupancy()
        assert free + live + unused == CAPACITY
        assert 0 <= reserved <= free + unused
        assert self.chats or live == reserved == 0


@pytest.mark.parametrize("variant", ["llama", "tied, no groups"])
def test_history_never_changes_the_logits(tmp_path, variant):
    folder = checkpoints.write(tmp_path, **checkpoints.VARIANTS[variant])
    decoder, judge = (checkpoints.decoder(folder, cells=CAPACITY) for _ in range(2))
    quick = settings(max_examples=40, stateful_step_count=40)
    run_state_machine_as_test(lambda: History(decoder, judge), settings=quick)
