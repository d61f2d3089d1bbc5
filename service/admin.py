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
from .dispatch import Dispatch
from .registry import Entry, check_alias

log = structlog.get_logger()


class Admin:
    def __init__(self, dispatch: Dispatch, folder: Path | None, device: DeviceChoice) -> None:
        self._dispatch, self._folder = dispatch, folder
        self._device: DeviceChoice = device
        self._one_at_a_time = asyncio.Lock()

    async def load(self, alias: str, name: str, *, replace: bool) -> Entry:
        """If this fails, whatever the alias served is still served."""
        check_alias(alias)
        async with self._one_at_a_time:
            model = await asyncio.to_thread(self._load, name)
        registry = self._dispatch.registry
        entry = (registry.register if replace else registry.register_if_absent)(alias, model)
        if entry is None:
            raise InvalidInputError(f"the alias {alias!r} is in use; --replace swaps its model")
        self._dispatch.replaced(entry)
        log_loaded(entry)
        return entry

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


def log_loaded(entry: Entry) -> None:
    findings = entry.model.spec.findings
    keys = ("source", "device", "card", "batched")
    shown = {key: findings[key] for key in keys if key in findings}
    log.info("loaded", model=entry.alias, version=entry.version, **shown)
    if findings.get("batched") is False:
        log.warning(f"serving row by row: {findings['batching']}", model=entry.alias)
    if nodes := findings.get("cpu_nodes"):
        log.warning(
            "some nodes stay on the CPU, so each pass stops to copy values there and back",
            model=entry.alias,
            nodes=nodes,
        )
    for note in findings.get("notes", ()):
        log.warning(note, model=entry.alias)
