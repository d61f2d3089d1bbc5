"""Imports what an operator names as module:factory. Nothing from the network may come here."""

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any


def import_factory(name: str, folder: Path) -> Any:
    """What `module` or `module:attribute` names. `folder` is searched first, as by `python -m`."""
    if (place := str(folder.resolve())) not in sys.path:
        sys.path.insert(0, place)
    return pkgutil.resolve_name(name)


def explain(error: Exception) -> str:
    """An exception from a user's code in one line, with where it was raised."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or isinstance(error, ImportError):
        return text
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
