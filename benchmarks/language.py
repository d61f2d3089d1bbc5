"""SmolLM2 in fp32, against onnxruntime-genai on the same threads; and the tokenizer cache."""

import functools
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from motorpool.core.text import Message
from motorpool.engine import load_language_model
from motorpool.engine.text.loop import Decoding, generate
from motorpool.engine.text.model import LanguageModel
from motorpool.engine.text.prefix_cache import PrefixCache
from tests.support import peers
from tests.support.processes import ROOT

from .harness import Figure, interleaved, share

CHATS, TURNS, SYSTEM_TOKENS, TURN_TOKENS, REPLY_TOKENS = 16, 4, 512, 24, 32
WAYS = ("one generator", "a generator on each core", "one batch")
_PAGES = sorted((ROOT / "docs").glob("*.md"))
PROSE = "".join(page.read_text() for page in _PAGES).replace("<", "")  # So no special tokens.


def genai_folder() -> Path:
    if not (folder := ROOT / "build" / "smollm2-genai").exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            peers.python(
                *("-m", "onnxruntime_genai.models.builder", "-i", peers.smollm2(), "-c", scratch),
                *("-o", f"{scratch}/out", "-p", "fp32", "-e", "cpu"),
                *("--extra_options", "prune_lm_head=true"),
            )
            Path(scratch, "out").rename(folder)
    return folder


def endless(model: LanguageModel, count: int) -> Decoding:
    legal = np.arange(model.core.decoder.architecture.vocab_size) != model.engine().eos_token
    return Decoding(max_tokens=count, mask=lambda _: legal)


def decode_rate(model: LanguageModel, prompt: list[int], count: int) -> float:
    engine, times = model.engine(), []
    generate(engine, prompt, endless(model, count + 4), lambda _: times.append(time.perf_counter()))
    engine.reset_cache()
    return count / (times[-1] - times[3])


def chats(system: list[int], turns: list[list[list[int]]]) -> float:
    model = load_language_model(peers.smollm2(), device="cpu")  # With nothing cached.

    def chat(own: list[list[int]]) -> None:
        engine, context = model.engine(), list(system)
        for turn in own:
            context += turn
            context += generate(engine, context, endless(model, REPLY_TOKENS)).tokens
        engine.reset_cache()

    start = time.perf_counter()
    with ThreadPoolExecutor(len(turns)) as pool:
        list(pool.map(chat, turns))
    return time.perf_counter() - start


def tokenizer_cache(model: LanguageModel) -> Iterator[Figure]:
    def seconds(cached: bool, texts: list[str]) -> float:
        encode = PrefixCache(model.tokenizer).encode if cached else model.tokenizer.encode
        start = time.perf_counter()
        for text in texts:
            encode(text)
        return time.perf_counter() - start

    def ratio(texts: list[str]) -> tuple[float, str]:
        trials = {str(c): functools.partial(seconds, c, texts) for c in (True, False)}
        cached, plain = interleaved(trials, 15).values()
        a, b = (statistics.median(v) / len(texts) * 1e6 for v in (cached, plain))
        return statistics.median(np.divide(cached, plain)), f"{a:.1f} against {b:.1f} µs a call"

    messages, growing = [], [""]
    while len(model.tokenizer.encode(growing[-1])) < 30_000:
        for role in ("user", "assistant"):
            start = len(messages) * 400 % (len(PROSE) - 400)
            messages.append(Message(role, PROSE[start : start + 400]))
        growing.append(model.template.render(messages[:-1]))
    slower, detail = ratio(growing[1:])
    name = "tokenizer cache, on a chat that grows to 30,000 tokens"
    yield Figure(name, 1 / slower, "{:.1f} times as fast", detail, at_least=5)
    slower, detail = ratio(growing[1:2] * 2000)
    yield Figure("tokenizer cache's time on a short prompt", slower, "{:.0%}", detail, at_most=1.1)


def run() -> Iterator[Figure]:
    model = load_language_model(peers.smollm2(), device="cpu")
    yield from tokenizer_cache(model)
    tokens = model.tokenizer.encode(PROSE)
    peer = {"folder": genai_folder(), "threads": model.spec.findings["threads"]}
    for context, at_least in ((128, 0.9), (1024, 0.7)):
        work = {"prompt": tokens[:context].tolist(), "count": 64}
        trials = {
            "ours": functools.partial(decode_rate, model, **work),
            "genai": functools.partial(peers.call, "decode_rate", **peer, **work),
        }
        name = f"decoding at context {context:,}, of onnxruntime-genai"
        yield share(name, *interleaved(trials, 7).values(), "tokens/s", at_least)

    system, rest = tokens[:SYSTEM_TOKENS].tolist(), tokens[SYSTEM_TOKENS:]
    turns = rest[: CHATS * TURNS * TURN_TOKENS].reshape(CHATS, TURNS, -1).tolist()
    ours = chats(system, turns)
    work = {"system": system, "turns": turns, "count": REPLY_TOKENS}
    theirs = {way: peers.call("chats", way=way, **peer, **work) for way in WAYS}
    detail = f"{ours:.1f} s against " + ", ".join(f"{s:.1f} ({way})" for way, s in theirs.items())
    name = f"{CHATS} chats, of onnxruntime-genai's best time"
    yield Figure(name, ours / min(theirs.values()), "{:.0%}", detail, at_most=0.5)
