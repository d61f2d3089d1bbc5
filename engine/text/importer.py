"""Turns a Llama-family checkpoint into a bundle. The decoder's graph is built at each load."""

import json
import shutil
import tempfile
from pathlib import Path

from ...adapters.bundle import MANIFEST, Bundle
from ...core.errors import InvalidInputError, PolicyError
from ..kv.architecture import Architecture
from .checkpoint import CONFIG, SMALL_FILES, WEIGHT_FILES, Checkpoint, read_json


def import_checkpoint(source: str, out: Path, *, int8: bool = False) -> None:
    """`source` is a folder or a hub id. `out` appears whole, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InvalidInputError(f"{out} exists and isn't an empty folder")
    folder, origin = Path(source), Path(source).resolve().name
    if not folder.is_dir():
        if folder.exists() or folder.is_absolute() or source.startswith("."):
            raise PolicyError(f"{source} isn't a folder")
        # What can't run is refused before its gigabytes are fetched.
        Architecture.from_config(read_json(_download(source, [CONFIG]) / CONFIG))
        folder = _download(source, [*SMALL_FILES, WEIGHT_FILES])
        origin = f"https://huggingface.co/{source}/tree/{folder.name}"
    files = Checkpoint.read(folder).files

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".importing-") as scratch:
            (partial := Path(scratch, "bundle")).mkdir()
            for name in files:
                shutil.copyfile(folder / name, partial / name)
            (partial / MANIFEST).write_text(
                f'model = "{CONFIG}"\n\n[decoder]\nint8 = {json.dumps(int8)}\n\n'
                f"[profile]\nsource = {json.dumps(origin, ensure_ascii=False)}\n"
                'output = { kind = "logits" }\n',
                encoding="utf-8",
            )
            bundle = Bundle.open(partial)
            bundle.write_profile(bundle.profile(files, pairs=False), pairs=False)
            partial.replace(out)
    except OSError as error:
        raise InvalidInputError(f"{out} can't be written: {error.strerror}") from None


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        why = str(error).strip().partition("\n")[0]
        raise PolicyError(
            f"{name!r} is no folder, and can't be fetched from the hub: {why}"
        ) from None
