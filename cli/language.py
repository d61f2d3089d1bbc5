"""motorpool import and motorpool generate"""

import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..core.errors import InvalidInputError
from ..core.host import loops
from ..core.host.waiting import OnLoop
from ..core.text import Message, Piece, Sampling
from ..driver.text import AsyncTextClient
from ..driver.transport.endpoint import is_url
from ..engine import DeviceChoice, load_language_model
from ..engine.loading import needing_extra
from .options import ServerOptions
from .output import printable, show

_SAMPLING, _SERVER = Sampling(), ServerOptions(timeout_s=600.0)
_MAX_IMAGE_BYTES = 2**26


def import_(source: str, /, *, out: Path, int8: bool = False, camera: tuple[str, ...] = ()) -> None:
    """Turn a checkpoint into a bundle.

    It takes LeRobot's ACT, Diffusion Policy and SmolVLA; and Llama, SmolLM2, Qwen2.5 and SmolVLM.

    Parameters
    ----------
    source
        A Hugging Face id, or a folder with config.json and safetensors.
    out
        The bundle's folder, which must be new or empty.
    int8
        Run a language model with 8-bit weights on the CPU: faster, but not the same logits.
    camera
        The key of a camera that the robot has, where it lacks some that a SmolVLA policy lists.
    """
    with needing_extra():
        from ..engine.importing import import_checkpoint

    import_checkpoint(source, out, int8=int8, cameras=camera)
    show([f"wrote {out}"])


def generate(
    model: str,
    prompt: str,
    /,
    *,
    image: tuple[Path, ...] = (),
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
    image
        A JPEG or PNG file to show before the prompt, to a model that has a vision tower.
    system
        A system prompt.
    device
        Where to run a local model: auto, cpu, cuda or webgpu.
    """
    messages = [Message("system", system)] if system is not None else []
    messages.append(Message("user", prompt, [*map(_read, image)]))

    async def from_a_server() -> None:
        client = AsyncTextClient(options.endpoint(model), OnLoop())
        try:
            await _print(client.generate(messages, sampling))
        finally:
            await client.close()

    local = None if is_url(model) else load_language_model(model, device=device)
    loops.run(from_a_server() if local is None else _print(local.generate(messages, sampling)))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"{path} can't be read: {error.strerror}") from None
    if len(data) > _MAX_IMAGE_BYTES:
        raise InvalidInputError(f"{path} is over the limit of {_MAX_IMAGE_BYTES:,} bytes")
    return data


async def _print(pieces: AsyncGenerator[Piece]) -> None:
    try:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                print(printable(piece.text), end="", flush=True)
    finally:
        print(flush=True)
