"""The dispatch's calls for language models, on its versions and accounts."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import replace

from ..core.errors import MotorpoolError, UnsupportedError
from ..core.model import as_error
from ..core.text import Message, OptionScores, Piece, Sampling, TextModel
from .dispatch import Dispatch
from .loop import late
from .metrics import CANCELLED, OK, outcome_of
from .models import Version


async def generate(
    dispatch: Dispatch, alias: str | None, messages: Sequence[Message], sampling: Sampling
) -> AsyncGenerator[Piece]:
    with _request(dispatch, alias) as (version, model):
        async with contextlib.aclosing(model.generate(messages, sampling)) as pieces:
            async for piece in pieces:
                if piece.finish is None:
                    yield piece
                else:
                    last = replace(piece, version=version.id)
                    version.metrics.count_tokens(last.usage)
                    break
            else:
                raise UnsupportedError("the model's text ended without saying why")
    yield last


async def score(
    dispatch: Dispatch,
    alias: str | None,
    messages: Sequence[Message],
    options: Sequence[str],
    *,
    conditional: bool,
    timeout_s: float | None,
) -> OptionScores:
    with _request(dispatch, alias) as (version, model):
        try:
            async with asyncio.timeout(timeout_s):
                scores = await model.score(messages, options, conditional=conditional)
        except TimeoutError:
            raise late(timeout_s or 0) from None
    version.metrics.count_tokens(scores.usage)
    return replace(scores, version=version.id)


@contextlib.contextmanager
def _request(dispatch: Dispatch, alias: str | None) -> Generator[tuple[Version, TextModel]]:
    try:
        version = dispatch.models.find(alias)
    except MotorpoolError as error:
        raise dispatch.refused(error) from None
    outcome, start = CANCELLED, time.monotonic()
    version.metrics.requests += 1
    dispatch.ledger.hold(version, 1)
    try:
        dispatch.ledger.check_open()
        if not isinstance(version.model, TextModel):
            raise UnsupportedError(f"{version.alias!r} is a policy, not a language model")
        yield version, version.model
        outcome = OK
    except Exception as cause:
        error = as_error(cause)
        outcome = outcome_of(error)
        raise error from None
    finally:
        version.metrics.count_response(outcome, time.monotonic() - start)
        dispatch.ledger.hold(version, -1)
