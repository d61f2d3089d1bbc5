"""Notices a file that is written to while a policy loads.

A load reads each file at one moment and hashes it at another. After a write in between, the
version would name other weights than those that run, or a mix of two checkpoints would run.
"""

import contextlib
from collections.abc import Generator
from pathlib import Path

from ...core.errors import PolicyError


class Stamps:
    """Each file's inode, size and times, from before it was first read."""

    def __init__(self) -> None:
        self._first: dict[Path, tuple[int, ...] | None] = {}

    def take(self, *paths: Path) -> None:
        for path in paths:
            self._first.setdefault(path, _stamp(path))

    @contextlib.contextmanager
    def unchanged(self) -> Generator[None]:
        """Raises PolicyError at the end if a file has changed. That replaces any error from within,
        since a half-written file can cause all sorts.
        """
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        for path, first in self._first.items():
            if _stamp(path) != first:
                raise PolicyError(
                    f"{path} changed while the policy was loading. Load it again once the file is "
                    "complete"
                )


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # `cp -p` and rsync set the modification time back, but nothing sets the change time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
