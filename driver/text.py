"""The client for a served language model. It is written once, as the policy client is."""

import contextlib
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from ..core.errors import (
    DeadlineExceededError,
    InvalidInputError,
    OverloadedError,
    UnreachableError,
)
from ..core.host.waiting import OnLoop, OnThreads, Waiter, finish
from ..core.text import Message, OptionScores, Piece, Sampling, check_options
from ..core.wire import text_codec
from ..protos import text_pb2 as pb
from .transport.endpoint import Endpoint
from .transport.link import Link

Prompt: TypeAlias = str | Sequence[Mapping[str, Any] | tuple[Any, ...]]
"""One user's turn, or a conversation of {"role": ..., "content": ...}, with any "images"."""


class AsyncTextClient:
    def __init__(self, endpoint: Endpoint, waiter: Waiter) -> None:
        address, *others = endpoint.addresses
        if others:
            raise InvalidInputError("a text client talks to one server")
        self._endpoint, self._waiter = endpoint, waiter
        self._link = Link(address, endpoint, waiter)

    async def generate(
        self, prompt: Prompt, sampling: Sampling | None = None
    ) -> AsyncGenerator[Piece]:
        """The assistant's next turn, as it comes. The timeout is for all of it."""
        message = text_codec.encode_generate(
            self._endpoint.model, to_messages(prompt), sampling or Sampling()
        )
        replies = self._replies("TextService/Generate", message.SerializeToString())
        async with contextlib.aclosing(replies):
            async for data in replies:
                yield text_codec.decode_piece(pb.GenerateResponse.FromString(data))

    async def score(
        self, prompt: Prompt, options: Sequence[str], *, allow_none: bool = False
    ) -> OptionScores:
        """With `allow_none`, the probabilities leave the mass of every other answer."""
        check_options(options)
        messages = text_codec.encode_messages(to_messages(prompt))
        message = pb.ScoreRequest(
            model=self._endpoint.model, messages=messages, options=options, allow_none=allow_none
        )
        (data,) = [
            data async for data in self._replies("TextService/Score", message.SerializeToString())
        ]
        return text_codec.decode_scores(pb.ScoreResponse.FromString(data))

    async def close(self) -> None:
        self._link.close()

    async def _replies(self, method: str, message: bytes) -> AsyncGenerator[bytes]:
        """Honours retry-after, unless some of the answer has come already."""
        deadline, begun = time.monotonic() + self._endpoint.timeout_s, False
        while True:
            try:
                async with contextlib.aclosing(
                    self._link.replies(method, message, deadline - time.monotonic())
                ) as replies:
                    async for data in replies:
                        begun = True
                        yield data
                return
            except (DeadlineExceededError, UnreachableError) as error:
                if not begun:
                    raise
                gone = isinstance(error, UnreachableError)
                why = "the server stopped or was lost" if gone else "the timeout passed"
                raise type(error)(f"the answer was cut short: {why}") from error
            except OverloadedError as error:
                if begun or time.monotonic() + error.retry_after_ms / 1000 >= deadline:
                    raise
                await self._waiter.sleep(max(error.retry_after_ms, 1) / 1000)


class TextClient:
    """Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._twin = AsyncTextClient(endpoint, OnThreads())

    def generate(self, prompt: Prompt, sampling: Sampling | None = None) -> Generator[Piece]:
        pieces = self._twin.generate(prompt, sampling)
        try:
            while (piece := finish(_next(pieces))) is not None:
                yield piece
        finally:
            finish(pieces.aclose())

    def score(
        self, prompt: Prompt, options: Sequence[str], *, allow_none: bool = False
    ) -> OptionScores:
        return finish(self._twin.score(prompt, options, allow_none=allow_none))

    def close(self) -> None:
        finish(self._twin.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect_text(address: str, **options: Any) -> TextClient:
    """It takes `model`, `token`, `tls_ca` and `timeout_s`, as `connect` does."""
    return TextClient(Endpoint.parse(address, **options))


@contextlib.asynccontextmanager
async def connect_text_async(address: str, **options: Any) -> AsyncGenerator[AsyncTextClient]:
    client = AsyncTextClient(Endpoint.parse(address, **options), OnLoop())
    try:
        yield client
    finally:
        await client.close()


def to_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [Message("user", prompt)]
    with contextlib.suppress(TypeError):
        messages = [Message(**m) if isinstance(m, Mapping) else Message(*m) for m in prompt]
        if not any(None in message for message in messages):  # protobuf would send it as "".
            return messages
    raise InvalidInputError("a prompt is text, or a list of messages with a role and content")


async def _next(pieces: AsyncGenerator[Piece]) -> Piece | None:
    return await anext(pieces, None)
