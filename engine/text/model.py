"""A language model: a KV core with its tokenizer and chat template, for many requests at once."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np

from ...adapters.bundle.folder import Bundle, Profile
from ...core.errors import InvalidInputError, OverloadedError, PolicyError, TooLargeError
from ...core.rows import Usage
from ...core.specs import Array, ModelSpec
from ...core.text import (
    MAX_IMAGES,
    Message,
    OptionScores,
    Piece,
    Sampling,
    TextModel,
    check_options,
)
from ..kv import Deferred, KvCore, KvSequence, Segment, Segments, Text
from ..kv.comparison import compare_with_cpu
from ..kv.decoder import Decoder, cell_bytes
from ..onnx.choosing import choose_device
from ..onnx.devices import CPU, pass_threads
from ..onnx.placement import Placement
from ..onnx.session import explaining
from ..options import DeviceChoice, parse_device
from .chat import TextStream
from .checkpoint import Checkpoint
from .kv_engine import KvTokenEngine
from .loop import Decoding, generate
from .prefix_cache import PrefixCache
from .sampling import Sampler
from .tiling import MARK
from .vision import VisionTower

MAX_REQUESTS = 256
DEFAULT_POOL_BYTES = 2**30
_MAX_CHARS_A_TOKEN = 64

_T = TypeVar("_T")
_Made = TypeVar("_Made", bound=Segment | Deferred)


class LanguageModel(TextModel):
    def __init__(
        self, bundle: Bundle, checkpoint: Checkpoint, profile: Profile, choice: DeviceChoice
    ) -> None:
        declared, device, shape = (
            bundle.manifest.decoder,
            choose_device(choice),
            checkpoint.architecture,
        )
        assert declared is not None
        if declared.int8 and device is not CPU:
            raise PolicyError("int8 is for the CPU: pass --device cpu, or import without --int8")
        self.options = parse_device(choice)[1] & {"fp16"}
        precision = "int8" if declared.int8 else "float16" if self.options else "float32"
        cells = declared.num_cells or min(DEFAULT_POOL_BYTES // cell_bytes(shape, precision), 2**20)
        threads, weights = pass_threads(), checkpoint.weights
        with explaining(f"the model doesn't run on {device}"):
            decoder = Decoder(
                shape, weights, device, precision=precision, num_cells=cells, threads=threads
            )
            self.core = KvCore(decoder)
            self.vision = checkpoint.vision and VisionTower(
                checkpoint.vision, weights, self.core, device, threads
            )
            self.placement = Placement(device)
            if device is not CPU or precision == "float16":
                self.placement += compare_with_cpu(decoder, weights)
                if self.vision is not None:
                    self.placement += self.vision.compare_with_cpu(weights)
        self.device, self.reuse, self._tiling = device, declared.reuse, checkpoint.tiling
        self.tokenizer, self.template = checkpoint.tokenizer, checkpoint.template
        self.cache = PrefixCache(self.tokenizer)
        self._end_tokens, self._temperature = checkpoint.end_tokens, profile.temperature
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, thread_name_prefix="text")
        self._running = 0
        findings: dict[str, Any] = {"source": profile.source, **self.placement.findings()}
        findings["language"] = {
            "precision": precision,
            "context": self.core.max_length,
            "cells": cells,
            "chat_template": self.template.present,
            "images": checkpoint.tiling is not None,
            "reuses_decoded_cells": self.reuse and self.core.decoding_is_exact,
        }
        self.spec = ModelSpec(
            stateful=False, seeded=False, version=profile.version, findings=findings
        )

    def engine(self, *, decode_cells: int = 0) -> KvTokenEngine:
        """A new conversation on this model's weights and pool."""
        return KvTokenEngine(
            self.core, self._end_tokens[0], decode_cells=decode_cells, reuse=self.reuse
        )

    def prompt(self, messages: Sequence[Message]) -> Array:
        """The tokens of a conversation, up to where the assistant's next turn begins."""
        self.check_size([message.content for message in messages])
        # A template writes its own BOS.
        return self.cache.encode(self.template.render(messages), wrap=not self.template.present)

    def segments(self, messages: Sequence[Message]) -> Segments:
        """As `prompt`, for a conversation that may have images."""
        files = [file for message in messages for file in message.images]
        if not files or self._tiling is None or self.vision is None:
            return Segments(Text(self.prompt(messages)))
        if len(files) > MAX_IMAGES:
            raise TooLargeError(f"a conversation may have {MAX_IMAGES} images, not {len(files)}")
        self.check_size([message.content for message in messages])
        first, *following = self.template.render(messages).split(MARK)
        if len(following) != len(files):
            raise InvalidInputError("the chat template doesn't show each of the images once")
        pieces: list[str | Deferred] = [first]
        for number, (file, text) in enumerate(zip(files, following, strict=True), 1):
            pieces += [*self._tiling.pieces(file, f"image {number}", self.vision), text]
        return Segments(*self.tokenized(pieces))

    def tokenized(self, pieces: Iterable[str | _Made]) -> Iterator[Text | _Made]:
        """Texts that follow one another are tokenized as one, as they were in training."""
        for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            if not is_text:
                yield from cast("Iterable[_Made]", run)
            elif len(tokens := self.cache.encode("".join(map(str, run)))):
                yield Text(tokens)

    def observe_tokenizer(self, on_hit: Callable[[], None], on_miss: Callable[[], None]) -> None:
        self.cache.on_hit.append(on_hit)
        self.cache.on_miss.append(on_miss)

    async def generate(
        self, messages: Sequence[Message], sampling: Sampling
    ) -> AsyncGenerator[Piece]:
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | None]()
        engine = self.engine(decode_cells=sampling.max_tokens)

        def emit(text: str) -> None:
            if text:
                loop.call_soon_threadsafe(pieces.put_nowait, Piece(text))

        running = self._start(engine, lambda: self._generate(engine, messages, sampling, emit))
        running.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            yield running.result()
        finally:
            engine.sequence.cancel()

    async def score(
        self, messages: Sequence[Message], options: Sequence[str], *, conditional: bool
    ) -> OptionScores:
        check_options(options)
        engine = self.engine()
        try:
            return await asyncio.shield(
                self._start(engine, lambda: self._score(engine, messages, options, conditional))
            )
        finally:
            engine.sequence.cancel()

    def _start(self, engine: KvTokenEngine, work: Callable[[], _T]) -> "asyncio.Future[_T]":
        """Each request has a thread, in which it blocks on the core's scheduler."""
        if self._running >= MAX_REQUESTS:
            raise OverloadedError(f"a language model runs {MAX_REQUESTS} requests at once", 250)

        def run() -> _T:
            try:
                return work()
            finally:
                engine.reset_cache()

        def ended(future: "asyncio.Future[_T]") -> None:
            self._running -= 1
            future.exception()  # Its caller may have gone.

        self._running += 1
        future = asyncio.wrap_future(self._threads.submit(run))
        future.add_done_callback(ended)
        return future

    def _generate(
        self,
        engine: KvTokenEngine,
        messages: Sequence[Message],
        sampling: Sampling,
        emit: Callable[[str], None],
    ) -> Piece:
        prompt, stream = self.segments(messages), TextStream(self.tokenizer, sampling.stop)
        sampler = Sampler(
            milli_temperature=round(sampling.temperature * 1000),
            top_k=sampling.top_k,
            milli_top_p=max(1, round(sampling.top_p * 1000)),
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
        )

        def stopped(tokens: Sequence[int]) -> bool:
            emit(stream.add(tokens[-1:]))
            return stream.stopped

        decoding = Decoding(
            max_tokens=sampling.max_tokens,
            sampler=sampler,
            end_tokens=self._end_tokens,
            stop=stopped,
        )
        engine.prefill_segments(prompt)
        output = generate(engine, None, decoding)
        usage = Usage(
            input_tokens=prompt.num_cells,
            output_tokens=len(output.tokens),
            cached_tokens=engine.sequence.cached_cells,
        )
        rest = stream.add([], last=True)
        return Piece(rest, "stop" if stream.stopped else output.finish, usage)

    def _score(
        self,
        engine: KvTokenEngine,
        messages: Sequence[Message],
        options: Sequence[str],
        conditional: bool,
    ) -> OptionScores:
        prompt = self.segments(messages)
        self.check_size(options)
        for option in options:
            self.template.check_text(option)
        # With the end of the turn, so that "open" and "open the door" are different answers.
        answers = [
            [*self.tokenizer.encode(option).tolist(), engine.eos_token] for option in options
        ]
        if len({tuple(answer) for answer in answers}) < len(answers):
            raise InvalidInputError("two of the options have the same tokens")
        engine.prefill_segments(prompt)
        with contextlib.ExitStack() as stack:
            forks = [stack.enter_context(engine.sequence.fork()) for _ in answers]
            logs = self._log_probabilities(forks, answers)
        chances = np.exp(logs - np.logaddexp.reduce(logs) * conditional)
        usage = Usage(
            input_tokens=prompt.num_cells + sum(len(answer) - 1 for answer in answers),
            cached_tokens=engine.sequence.cached_cells,
        )
        rest = 0.0 if conditional else max(0.0, 1 - float(chances.sum()))
        return OptionScores(chances.tolist(), conditional, rest, self._temperature, usage)

    def _log_probabilities(self, forks: list[KvSequence], answers: list[list[int]]) -> Array:
        logs = np.zeros(len(answers))
        for place in range(max(map(len, answers))):
            for index, answer in enumerate(answers):
                if place < len(answer):
                    logits = np.asarray(forks[index].logits, np.float64) / self._temperature
                    logits -= logits.max()
                    logs[index] += logits[answer[place]] - np.log(np.exp(logits).sum())
            longer = [index for index, answer in enumerate(answers) if place + 1 < len(answer)]
            self.core.decode([forks[i] for i in longer], [answers[i][place] for i in longer])
        return logs

    def check_size(self, texts: Sequence[str | bytes]) -> None:
        limit = self.core.max_length
        if len(texts) > limit or sum(map(len, texts)) > limit * _MAX_CHARS_A_TOKEN:
            raise TooLargeError(
                f"the text is far longer than the model's context of {limit:,} tokens"
            )
