"""What runs in the peers' environment: transformers as the reference, and onnxruntime-genai.

python benchmarks/language_peer.py FUNCTION < arguments.json > result.json
"""

import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np


def reference(folder: str, prompt: list[int], count: int) -> dict[str, Any]:
    """The greedy tokens, and the logits before each."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, logits = list(prompt), []
    with torch.no_grad():
        for _ in range(count):
            logits.append(model(torch.tensor([tokens])).logits[0, -1].tolist())
            tokens.append(int(np.argmax(logits[-1])))
    return {"tokens": tokens[len(prompt) :], "logits": logits}


def chat_prompt(folder: str, messages: list[dict[str, str]]) -> list[int]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def _model(folder: str, threads: int) -> Any:
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    config = genai.Config(folder)
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    return genai.Model(config)


def _generator(model: Any, length: int, batch: int = 1) -> Any:
    import onnxruntime_genai as genai

    parameters = genai.GeneratorParams(model)
    # The least length keeps it from ending early, as the other side's mask does.
    parameters.set_search_options(
        max_length=length + 1, min_length=length, batch_size=batch, do_sample=False
    )
    return genai.Generator(model, parameters)


def decode_rate(folder: str, threads: int, prompt: list[int], count: int) -> float:
    generator = _generator(_model(folder, threads), len(prompt) + count + 8)
    generator.append_tokens(np.array(prompt, np.int32))
    for _ in range(4):
        generator.generate_next_token()
    start = time.perf_counter()
    for _ in range(count):
        generator.generate_next_token()
    return count / (time.perf_counter() - start)


def chats(
    folder: str, threads: int, way: str, system: list[int], turns: list[Any], count: int
) -> float:
    """The seconds that all the chats take. `turns` has the tokens of each chat's user turns."""
    length = len(system) + sum(len(turn) + count for turn in turns[0])

    def rewinding(model: Any, share: list[Any]) -> None:
        """One chat at a time. Nothing is prefilled twice."""
        generator = _generator(model, length)
        generator.append_tokens(np.array(system, np.int32))
        for chat in share:
            generator.rewind_to(len(system))
            for turn in chat:
                generator.append_tokens(np.array(turn, np.int32))
                for _ in range(count):
                    generator.generate_next_token()

    def batched(model: Any) -> None:
        """All at once. A batch can't be appended to, so each turn is prefilled whole."""
        contexts = np.array([system] * len(turns), np.int32)
        for turn in zip(*turns, strict=True):
            generator = _generator(model, length, len(turns))
            generator.append_tokens(np.hstack([contexts, np.array(turn, np.int32)]))
            for _ in range(count):
                generator.generate_next_token()
            contexts = np.array([generator.get_sequence(row) for row in range(len(turns))])

    model = _model(folder, 1 if way == "a generator on each core" else threads)
    start = time.perf_counter()
    if way == "one batch":
        batched(model)
    else:
        workers = 1 if way == "one generator" else threads
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda w: rewinding(model, turns[w::workers]), range(workers)))
    return time.perf_counter() - start


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = globals()[sys.argv[1]](**json.load(sys.stdin))
    json.dump(result, sys.stdout)
