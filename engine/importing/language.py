"""A language model's bundle is its checkpoint's files. Its graphs are built at each load."""

import shutil
from pathlib import Path
from typing import Any

import tomli_w

from ...adapters.bundle.folder import MANIFEST, Bundle
from ..kv.architecture import Architecture
from ..text.checkpoint import CONFIG, SMALL_FILES, WEIGHT_FILES, Checkpoint
from .source import Source


def write_bundle(source: Source, config: dict[str, Any], out: Path, *, int8: bool) -> None:
    Architecture.from_config(config)
    folder = source.fetch(*SMALL_FILES, WEIGHT_FILES)
    files = Checkpoint.read(folder).files
    for name in files:
        shutil.copyfile(folder / name, out / name)
    manifest = {"model": CONFIG, "decoder": {"int8": int8}, "profile": {"source": source.origin}}
    (out / MANIFEST).write_text(tomli_w.dumps(manifest), encoding="utf-8")
    bundle = Bundle.open(out)
    bundle.write_profile(bundle.profile(files, pairs=False), pairs=False)
