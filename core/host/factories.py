"""Imports what an operator names as module:factory. Nothing from the network may come here."""

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from ..errors import PolicyError

_bundle_modules: dict[str, Path] = {}


def import_factory(name: str, folder: Path) -> Any:
    """What `module` or `module:attribute` names. `folder` is searched first, as by `python -m`."""
    if ".py:" in name:
        raise ImportError(f"name the module without .py, as in {name.replace('.py:', ':')}")
    if (place := str(folder.resolve())) not in sys.path:
        sys.path.insert(0, place)
    return pkgutil.resolve_name(name)


def claim_modules(folder: Path) -> None:
    """Refuses a bundle that would get another's code, since Python has one module for each name."""
    folder = folder.resolve()
    names = [module.name for module in pkgutil.iter_modules([str(folder)])]
    for name in names:
        loaded = getattr(sys.modules.get(name), "__file__", None)
        other = Path(loaded).resolve() if loaded else _bundle_modules.get(name, folder)
        if not other.is_relative_to(folder) and name != "__main__":
            raise PolicyError(
                f"{folder} has a module {name!r}, and so has {other}. One process can't import "
                "both: rename one, or serve them from separate processes"
            )
    _bundle_modules.update(dict.fromkeys(names, folder))


def explain(error: Exception) -> str:
    """An exception from a user's code in one line, with where it was raised."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    stack = traceback.extract_tb(error.__traceback__)
    if not stack or isinstance(error, ImportError):
        return text
    return f"{text} ({Path(stack[-1].filename).name}, line {stack[-1].lineno})"
