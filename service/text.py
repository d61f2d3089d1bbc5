"""The dispatch's calls for language models, on its registry, deadlines and accounts."""

import contextlib
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import replace

from ..core.errors import MotorpoolError, UnsupportedError
from ..core.model import as_error
from ..core.text import Message, OptionScores, Piece, Sampling, TextModel
from .dispatch import Dispatch
from .metrics import CANCELLED, OK, outcome_of
from .registry import Entry


async def generate(
    dispatch: Dispatch, alias: str | None, messages: Sequence[Message], sampling: Sampling
) -> AsyncGenerator[Piece]:
    with _request(dispatch, alias) as (entry, model):
        async with contextlib.aclosing(model.generate(messages, sampling)) as pieces:
            async for piece in pieces:
                if piece.finish is None:
                    yield piece
                else:
                    last = replace(piece, version=entry.version)
                    dispatch.metrics.model(entry.alias).count_tokens(last.usage)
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
    with _request(dispatch, alias) as (entry, model), dispatch.deadlines.after(timeout_s):
        scores = await model.score(messages, options, conditional=conditional)
    dispatch.metrics.model(entry.alias).count_tokens(scores.usage)
    return replace(scores, version=entry.version)


@contextlib.contextmanager
def _request(dispatch: Dispatch, alias: str | None) -> Generator[tuple[Entry, TextModel]]:
    try:
        entry = dispatch.registry.find(alias)
    except MotorpoolError as error:
        raise dispatch.refused(error) from None
    metrics, outcome, start = dispatch.begin(entry.alias), CANCELLED, time.perf_counter()
    try:
        dispatch.check_ready()
        if not isinstance(entry.backend, TextModel):
            raise UnsupportedError(f"{entry.alias!r} is a policy, not a language model")
        yield entry, entry.backend
        outcome = OK
    except Exception as cause:
        error = as_error(cause)
        outcome = outcome_of(error)
        raise error from None
    finally:
        dispatch.end(metrics, outcome, time.perf_counter() - start)
