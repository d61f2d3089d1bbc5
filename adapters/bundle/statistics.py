"""Normalisation statistics, from a bundle's JSON file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import PolicyError, listed, nearest
from ...core.specs import Array
from .manifest import Normalize, read_text

MAX_STATISTICS_BYTES = 2**26
_RANGES = {"min_max": ("min", "max"), "quantile": ("q01", "q99")}


class Statistics:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._entries: Any = None
        if path is not None:
            try:
                self._entries = json.loads(read_text(path, max_bytes=MAX_STATISTICS_BYTES))
            except (ValueError, RecursionError) as error:
                raise PolicyError(f"{path} isn't JSON: {error}") from None

    def centre_and_spread(self, normalize: Normalize) -> tuple[Array, Array]:
        """Any method as (x - centre) / spread. The caller adds the key to a ValueError."""
        entry, epsilon = self._entry(normalize.key), normalize.epsilon
        if normalize.method != "mean_std":
            low, high = self._vectors(entry, *_RANGES[normalize.method])
            spread = (high - low + epsilon) / 2
            centre = low + spread
        elif "var" in entry and "std" not in entry:
            centre, variance = self._vectors(entry, "mean", "var")
            spread = np.sqrt(np.maximum(variance + epsilon, 0))
        else:
            centre, deviation = self._vectors(entry, "mean", "std")
            spread = deviation + epsilon
        if "mask" in entry:
            _, mask = self._vectors(entry | {"centre": centre}, "centre", "mask")
            centre, spread = np.where(mask, centre, 0.0), np.where(mask, spread, 1.0)
        if not (spread > 0).all():
            raise ValueError(f"{self._path} gives dimension {spread.argmin()} no spread")
        return centre, spread

    def _entry(self, key: str) -> dict[str, Any]:
        if self._path is None:
            raise ValueError('there are no statistics: put statistics = "FILE.json" at the top')
        entry = self._entries
        path = [key] if isinstance(entry, dict) and key in entry else filter(None, key.split("/"))
        for name in path:
            names = list(entry) if isinstance(entry, dict) else []
            if name not in names:
                raise ValueError(f"{self._path} has no entry {name!r}: {nearest(name, names)}")
            entry = entry[name]
        if not isinstance(entry, dict):
            raise ValueError(f"the entry {key!r} of {self._path} must be an object")
        return entry

    def _vectors(self, entry: dict[str, Any], *names: str) -> list[Array]:
        if not entry.keys() >= set(names):
            raise ValueError(
                f"expected {listed(names)} in {self._path}, found {listed(entry)}; "
                "`key` picks an entry"
            )
        problem = f"{listed(names)} in {self._path} must be equally long lists of finite numbers"
        try:
            vectors = np.stack([np.asarray(entry[name], np.float64).ravel() for name in names])
        except (TypeError, ValueError):
            raise ValueError(problem) from None
        if not np.isfinite(vectors).all():
            raise ValueError(problem)
        return list(vectors)
