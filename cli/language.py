"""motorpool import and motorpool generate"""

import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..core import loops
from ..core.text import Message, Piece, Sampling
from ..driver.endpoint import is_url
from ..driver.scheduling import OnLoop
from ..driver.text import AsyncTextClient
from ..engine import DeviceChoice, load_language_model
from ..engine.loading import needing_extra
from .options import ServerOptions
from .output import printable, show

_SAMPLING, _SERVER = Sampling(), ServerOptions(timeout_s=600.0)


def import_(source: str, /, *, out: Path, int8: bool = False) -> None:
    """Turn a Llama, SmolLM2 or Qwen2.5 checkpoint into a bundle.

    Parameters
    ----------
    source
        A Hugging Face id, or a folder with config.json, tokenizer.json and safetensors.
    out
        The bundle's folder, which must be new or empty.
    int8
        Run with 8-bit weights on the CPU: faster, but not the same logits.
    """
    with needing_extra():
        from ..engine.text.importer import import_checkpoint

    import_checkpoint(source, out, int8=int8)
    show([f"wrote {out}"])


def generate(
    model: str,
    prompt: str,
    /,
    *,
    system: str | None = None,
    sampling: Annotated[Sampling, Parameter(name="*")] = _SAMPLING,
    device: DeviceChoice = "auto",
    options: ServerOptions = _SERVER,
) -> None:
    """Print a language model's answer.

    Parameters
    ----------
    model
        A folder that `motorpool import` wrote, or grpc://HOST:PORT[/ALIAS].
    prompt
        The user's turn.
    system
        A system prompt.
    device
        Where to run a local model.
    """
    messages = [Message("system", system)] if system is not None else []
    messages.append(Message("user", prompt))

    async def from_a_server() -> None:
        client = AsyncTextClient(options.endpoint(model), OnLoop())
        try:
            await _print(client.generate(messages, sampling))
        finally:
            await client.close()

    local = None if is_url(model) else load_language_model(model, device=device)
    loops.run(from_a_server() if local is None else _print(local.generate(messages, sampling)))


async def _print(pieces: AsyncGenerator[Piece]) -> None:
    try:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                print(printable(piece.text), end="", flush=True)
    finally:
        print(flush=True)
