"""Token-action policies on a tiny decoder, against a plain forward pass with no cache."""

import asyncio
import re
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from motorpool.adapters.bundle import manifest
from motorpool.core import BrokenReplyError, InvalidInputError, PredictRequest, new_episode_ids
from motorpool.core.conformance import CHECKS
from motorpool.core.errors import PolicyError, TooLargeError, UnsupportedError
from motorpool.core.nesting import to_array
from motorpool.engine import load_policy
from motorpool.engine.text.tokenizer import Tokenizer
from motorpool.engine.vla.codes import make_code
from motorpool.service.admin import Admin
from motorpool.service.dispatch import Dispatch
from motorpool.service.limits import Limits

from ..support import checkpoints, vocabularies
from ..support.local import connection, play
from ..support.token_policies import (
    BINS,
    CAMERA,
    INSTRUCTION,
    NUMBERS,
    STATE,
    STEPS,
    bundle,
    observations,
)
from ..support.waiting import until


def request(rows, step=0, episodes=None):
    tensors = {key: to_array(key, [row[key] for row in rows]) for key in rows[0]}
    episodes = new_episode_ids(len(rows)) if episodes is None else episodes
    return PredictRequest(episodes, np.full(len(rows), step), tensors)


def plain_chunk(folder, pieces, allowed=lambda values: True):
    """Greedy bins after some texts, token lists and embeddings."""
    tokenizer, x = Tokenizer(vocabularies.byte_level()), []
    for piece in pieces:
        tokens = tokenizer.encode(piece) if isinstance(piece, str) else piece
        x += [piece] if isinstance(piece, np.ndarray) else [*checkpoints.embed(folder, tokens)]
    values, levels = [], np.linspace(-1, 1, 41)
    for _ in range(6):
        ranked = np.argsort(-checkpoints.plain_logits(folder, np.array(x, float))[240:199:-1])
        best = next(level for level in ranked if allowed([*values, levels[level]]))
        values.append(levels[best])
        x.append(checkpoints.embed(folder, 240 - best))
    return np.reshape(values, (3, 2)).astype(np.float32)


def state_prompt(row):
    bins = (100 + np.rint((row["arm"] + 1) * 25)).astype(int).tolist()
    return [f"<s>You are a careful robot. Task: {row['task']}", bins]


async def test_each_row_of_a_batch_gets_the_plain_models_bins(tmp_path):
    policy = load_policy(bundle(tmp_path, INSTRUCTION, STATE, BINS))
    rows = [*observations(3, "stack"), *observations(2, "open the café's door", seed=1)]
    reply = await policy.predict(request(rows))
    expected = [plain_chunk(tmp_path, state_prompt(row)) for row in rows]
    np.testing.assert_array_equal(reply.actions[""], expected)
    assert len({chunk.tobytes() for chunk in expected}) > 2
    assert reply.usage.output_tokens == 5 * 6
    assert reply.usage.cached_tokens >= 4 * 30, "the episodes share their prompt's beginning"


@pytest.mark.parametrize("when_full", ["slide", "restart"])
@pytest.mark.parametrize("horizon", [1, 3])
@pytest.mark.parametrize("decoder", ["", "reuse = false\nnum_cells = 512", "num_cells = 64"])
def test_a_context_is_the_steps_declared_however_they_came(tmp_path, when_full, horizon, decoder):
    folder = bundle(tmp_path, INSTRUCTION, STEPS.format(when_full), BINS, decoder=decoder)
    tensors, seen = load_file(folder / "model.safetensors"), observations(10)
    weight, bias = (tensors[f"projections.arm.{name}"] for name in ("weight", "bias"))
    expected = []
    for step in range(0, len(seen), horizon):
        first = max(0, step - 3) if when_full == "slide" else step - step % 4
        pieces = [state_prompt(seen[0])[0]]
        for past in seen[first : step + 1]:
            pieces += [weight @ past["arm"] + bias, ";"]
        expected += [*plain_chunk(folder, [*pieces[:-1], "; Act:"])[:horizon]]
    np.testing.assert_array_equal(play(load_policy(folder), seen, horizon=horizon), expected[:10])


async def test_past_steps_are_held_as_cells_until_the_episode_ends(tmp_path):
    policy = load_policy(bundle(tmp_path, INSTRUCTION, STEPS.format("error"), BINS))
    episodes, core = new_episode_ids(1), policy.model.core
    for step, row in enumerate(observations(4)):
        usage = (await policy.predict(request([row], step, episodes))).usage
        assert step == 0 or usage.input_tokens - usage.cached_tokens == len("x; Act:")
        assert core.occupancy().live == usage.input_tokens
    (fault,) = (await policy.predict(request([row], 4, episodes))).faults
    assert isinstance(fault.error, TooLargeError)
    assert "holds 4 steps" in str(fault.error)
    await policy.reset_adapter(episodes)
    assert (core.occupancy().live, core.occupancy().reserved) == (0, 0)


async def test_more_episodes_than_the_pool_holds_only_take_longer(tmp_path):
    chunks = []
    for cells in (4096, 96):
        sections = INSTRUCTION, STEPS.format("slide"), BINS
        policy = load_policy(bundle(tmp_path, *sections, decoder=f"num_cells = {cells}"))
        episodes = new_episode_ids(12)
        for step in range(3):
            rows = [observations(3, f"task {i}", seed=i)[step] for i in range(12)]
            reply = await policy.predict(request(rows, step, episodes))
            assert not reply.faults
        chunks.append(reply.actions[""])
    np.testing.assert_array_equal(*chunks)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "prompt",
    [STATE + NUMBERS, STEPS.format("slide") + BINS, CAMERA + BINS],
    ids=["state", "steps", "camera"],
)
async def test_the_contract(tmp_path, check, prompt):
    await check(load_policy(bundle(tmp_path, INSTRUCTION, prompt, vision="camera" in prompt)))


async def test_the_rows_of_many_requests_share_the_cores_passes(tmp_path, monkeypatch):
    policy = load_policy(bundle(tmp_path, INSTRUCTION, STATE, BINS))
    decoder, sizes = policy.model.core.decoder, []
    run = decoder.run
    monkeypatch.setattr(decoder, "run", lambda rows, **o: sizes.append(len(rows)) or run(rows, **o))
    with policy.model.core.scheduler.lock:  # Until all have arrived.
        calls = asyncio.gather(*(policy.predict(request([row])) for row in observations(8)))
        await asyncio.sleep(0.3)
    await calls
    assert not policy.fuses_predicts
    assert max(sizes) > 4


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("replace", [False, True])
async def test_the_pool_of_a_model_that_is_no_longer_served_is_freed(tmp_path, replace):
    (folder := tmp_path / "arm").mkdir()
    bundle(folder, INSTRUCTION, CAMERA, BINS, vision=True)
    admin = Admin(Dispatch(Limits()), tmp_path, "cpu")
    decoder = weakref.ref(
        (await admin.load("m", "arm", replace=False)).version.model.model.core.decoder
    )
    await (admin.load("m", "arm", replace=True) if replace else admin.unload("m"))
    await asyncio.sleep(0)
    await asyncio.to_thread(until, lambda: decoder() is None, 10)


def test_a_bidirectional_block_is_never_reused_in_part(tmp_path):
    both_ways = re.sub(r"(\[\[prompt]])", r"\1\nbidirectional = true", INSTRUCTION + STATE)
    policy = load_policy(bundle(tmp_path, both_ways, BINS))
    causal = load_policy(bundle(tmp_path, INSTRUCTION, STATE, BINS))
    replies = [policy.answer([request([row])])[0] for row in observations(3)]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0]
    assert not np.array_equal(play(policy, observations(3)), play(causal, observations(3)))


GUARDED = "[action]\nscale = 2\noffset = 10\n[guard]\nlow = [9, 10]\nhigh = 11\nmax_change = 0.55\n"


def test_a_guard_gives_the_likeliest_bins_whose_final_actions_are_within_limits(tmp_path):
    def allowed(values):
        actions = 2 * np.array(values) + 10
        low = (9, 10)[(len(values) - 1) % 2]
        steady = len(values) < 3 or abs(actions[-1] - actions[-3]) < 0.55
        return low - 1e-9 <= actions[-1] <= 11 + 1e-9 and steady

    folder = bundle(tmp_path, INSTRUCTION, STATE, BINS, GUARDED, "budget = 240")
    rows = observations(4)
    (reply,) = load_policy(folder).answer([request(rows)])
    expected = [2 * plain_chunk(folder, state_prompt(row), allowed) + 10 for row in rows]
    np.testing.assert_allclose(reply.actions[""], expected, atol=1e-5)
    assert not np.allclose(expected, [2 * plain_chunk(folder, state_prompt(r)) + 10 for r in rows])


def test_a_guard_holds_numbers_written_as_text(tmp_path):
    folder = bundle(tmp_path, INSTRUCTION, STATE, NUMBERS, GUARDED, "budget = 240")
    (reply,) = load_policy(folder).answer([request(observations(16))])
    chunks = reply.actions[""]
    assert not reply.faults
    assert ((chunks >= (9, 10)) & (chunks <= 11)).all()
    assert (np.abs(np.diff(chunks, axis=1)) <= np.float32(0.55)).all()


@pytest.mark.parametrize(("frames", "horizon"), [(1, 1), (3, 2), (3, 3)])
def test_a_guard_limits_the_change_from_one_chunk_to_the_next(tmp_path, frames, horizon):
    def largest_change(limit):
        tokens = BINS.replace("frames = 3", f"frames = {frames}")
        limits = f"[action]\nscale = 2\noffset = 10\n[guard]\n{limit}"
        policy = load_policy(bundle(tmp_path, INSTRUCTION, STATE, tokens, limits))
        actions = play(policy, observations(12), horizon=horizon)
        return np.abs(np.diff(actions, axis=0))[horizon - 1 :: horizon].max()

    assert 0 < largest_change("max_change = 0.25") <= 0.25 < largest_change("")


@pytest.mark.parametrize("playback", [{"prefetch": 1}, {"ensemble": 0.01}])
def test_playback_that_would_get_round_max_change_is_refused(tmp_path, playback):
    policy = load_policy(bundle(tmp_path, INSTRUCTION, STATE, BINS, GUARDED))
    with pytest.raises(UnsupportedError, match="max_change"):
        connection(policy, **playback)


@pytest.mark.parametrize(
    ("limits", "message"),
    [("low = 0.99\nbudget = 1", "after 1 rollbacks"), ("low = 5\nbudget = 99", "no action")],
)
def test_a_guard_that_fails_gives_an_error_and_no_action(tmp_path, limits, message):
    policy = load_policy(bundle(tmp_path, INSTRUCTION, STATE, BINS, f"[guard]\n{limits}"))
    with pytest.raises(BrokenReplyError, match=message):
        play(policy, observations(1))
    assert policy.model.core.occupancy().live == 0


class Pieces:
    """A tokenizer whose tokens straddle numbers, as some real ones do."""

    texts = (*"0123456789 ,", ", ", " 1", " 25", "10", "007", "1 2", "3,", "  ", "\n", "", "7a")

    def encode(self, text):
        return np.array([self.texts.index(text)])

    def decode(self, tokens):
        return "".join(self.texts[token] for token in tokens)


@settings(max_examples=300)
@given(
    st.data(),
    st.sampled_from([1, 9, 25, 1000]),
    st.integers(1, 4),
    st.sampled_from([" ", ",", ", "]),
)
def test_whatever_legal_tokens_are_chosen_the_output_parses(data, most, count, separator):
    declared = manifest.Code(numbers=most, separator=separator)
    code, tokens = make_code(declared, count, Pieces(), len(Pieces.texts), "tokens"), []
    while not tokens or not code.complete(tokens):
        tokens.append(data.draw(st.sampled_from(np.flatnonzero(code.legal(tokens)).tolist())))
    assert len(tokens) <= code.max_tokens
    number = "(?:0|[1-9][0-9]*)"
    found = re.match(
        f" ?({number}(?:{separator}{number}){{{count - 1}}})(?![0-9])", Pieces().decode(tokens)
    )
    assert code.read(tokens).settled == [int(text) for text in found[1].split(separator)]
    assert max(code.read(tokens).settled) <= most


@pytest.mark.parametrize(
    ("task", "error"),
    [("go</s>", InvalidInputError), (b"\xff", InvalidInputError), ("x " * 3000, TooLargeError)],
    ids=["a special token", "not UTF-8", "too long"],
)
def test_a_bad_instruction_fails_its_own_row(tmp_path, task, error):
    policy = load_policy(bundle(tmp_path, INSTRUCTION, STATE, BINS))
    (reply,) = policy.answer([request([*observations(1, task), *observations(1)])])
    assert [(fault.row, type(fault.error)) for fault in reply.faults] == [(0, error)]
    expected = plain_chunk(tmp_path, state_prompt(observations(1)[0]))
    np.testing.assert_array_equal(reply.actions[""][1], expected)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (INSTRUCTION, r"needs \[tokens]"),
        (BINS, "does nothing without prompt"),
        ('[[prompt]]\ntext = "a"\n' + BINS, "must read an observation"),
        ('[[prompt]]\ntext = "a"\nfrom = "b"\n' + BINS, r"prompt\[0]: a segment has one of"),
        ('[[prompt]]\nform = "b"\n' + BINS, "did you mean 'from'"),
        ('[[prompt]]\nimage = "a"\n' + BINS, "no vision tower"),
        (STATE.replace("size = 3", "") + BINS, "`size` is missing"),
        (STATE + "each_step = true\n" + BINS, r"\[context] goes together"),
        (STATE + BINS.replace("240", "272"), "below 272"),
        (STATE + BINS + "numbers = 5", "either bins"),
        (STATE + BINS + "[guard]\nlow = [0, 0, 0]", "guard.low: expected one number or 2"),
        (STEPS.format("slide").replace('tion = "arm"', 'tion = "leg"') + BINS, "projections.leg"),
        (STEPS.format("slide").replace('";"', '";"\nbidirectional = true') + BINS, "causal"),
    ],
)
def test_a_wrong_declaration_is_named(tmp_path, sections, message):
    with pytest.raises(PolicyError, match=message):
        load_policy(bundle(tmp_path, sections))
