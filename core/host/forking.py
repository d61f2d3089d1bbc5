"""Lets objects start afresh in a forked child, which has its parent's sockets but no threads."""

import os
import weakref
from typing import Protocol


class _Restartable(Protocol):
    def after_fork(self) -> None: ...


_watched = weakref.WeakSet[_Restartable]()


def watch(item: _Restartable) -> None:
    """Its `after_fork` is called in each child, for as long as it lives."""
    _watched.add(item)


def _restart_all() -> None:
    for item in [*_watched]:
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
