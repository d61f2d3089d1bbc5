"""Loads and unloads models while serving, from the one folder that the operator named."""

import asyncio
from pathlib import Path

import structlog

from ..adapters.bundle.folder import MANIFEST, Bundle
from ..core.errors import (
    InvalidInputError,
    PolicyError,
    UnknownModelError,
    UnsupportedError,
    nearest,
)
from ..core.model import RuntimeModel
from ..engine import DeviceChoice, load_policy
from .dispatch import Dispatch, Loaded
from .models import check_alias

log = structlog.get_logger()


class Admin:
    def __init__(self, dispatch: Dispatch, folder: Path | None, device: DeviceChoice) -> None:
        self._dispatch, self._folder = dispatch, folder
        self._device: DeviceChoice = device
        self._one_at_a_time = asyncio.Lock()

    async def load(self, alias: str, name: str, *, replace: bool) -> Loaded:
        """If this fails, whatever the alias served is still served."""
        check_alias(alias)
        async with self._one_at_a_time:
            model = await asyncio.to_thread(self._load, name)
        if alias in self._dispatch.models.by_alias and not replace:
            raise InvalidInputError(f"the alias {alias!r} is in use; --replace swaps its model")
        log_loaded(loaded := self._dispatch.serve(alias, model))
        return loaded

    async def unload(self, alias: str) -> None:
        await self._dispatch.unload(alias)
        log.info("unloaded", model=alias)

    def _load(self, name: str) -> RuntimeModel:
        if self._folder is None:
            raise UnsupportedError("the server was started without --models-dir")
        # The name only picks from a listing. It is never made into a path.
        offered = {
            path.name: path
            for path in self._folder.iterdir()
            if path.suffix == ".onnx" or (path / MANIFEST).is_file()
        }
        if name not in offered:
            raise UnknownModelError(
                f"the models folder has no {name[:80]!r}: {nearest(name, offered)}"
            )
        try:
            if Bundle.open(offered[name]).is_python:
                raise UnsupportedError("a Python policy can only be named when the server starts")
            log.info("loading", name=name)
            return load_policy(offered[name], device=self._device)
        except PolicyError as error:
            log.warning("not loaded", name=name, error=str(error))
            raise InvalidInputError(str(error)) from None


def log_loaded(loaded: Loaded) -> None:
    version, findings = loaded.version, loaded.version.model.spec.findings
    keys = ("source", "device", "card", "batched")
    shown = {key: findings[key] for key in keys if key in findings}
    log.info("loaded", model=version.alias, version=version.id, **shown)
    if loaded.staying:
        log.warning(
            "some clients stay on an earlier version until they connect again",
            model=version.alias,
            routes=len(loaded.staying),
        )
    if findings.get("batched") is False:
        log.warning(f"serving row by row: {findings['batching']}", model=version.alias)
    if nodes := findings.get("cpu_nodes"):
        log.warning(
            "some nodes stay on the CPU, so each pass stops to copy values there and back",
            model=version.alias,
            nodes=nodes,
        )
    for note in findings.get("notes", ()):
        log.warning(note, model=version.alias)
