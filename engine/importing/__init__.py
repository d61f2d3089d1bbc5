"""Turns a checkpoint, from a folder or the hub, into a bundle."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...adapters.bundle.manifest import read_json
from ...core.errors import InvalidInputError
from ..text.checkpoint import CONFIG
from . import language, lerobot
from .source import Source


def import_checkpoint(
    name: str, out: Path, *, int8: bool = False, cameras: Sequence[str] = ()
) -> None:
    """`name` is a folder or a hub id. `out` appears whole, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InvalidInputError(f"{out} exists and isn't an empty folder")
    source = Source(name)
    # What can't run is refused before its gigabytes are fetched.
    config = read_json(source.fetch(CONFIG) / CONFIG)
    is_policy = "type" in config and "architectures" not in config
    if int8 if is_policy else cameras:
        raise InvalidInputError("--int8 is for language models, and --camera for SmolVLA")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".importing-") as scratch:
            (partial := Path(scratch, "bundle")).mkdir()
            if is_policy:
                lerobot.write_bundle(source, config, partial, cameras=cameras)
            else:
                language.write_bundle(source, config, partial, int8=int8)
            partial.replace(out)
    except OSError as error:
        raise InvalidInputError(f"{out} can't be written: {error.strerror}") from None
