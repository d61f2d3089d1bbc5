"""Keeps all other use of the GPU away from the capture of a graph.

ONNX Runtime captures in CUDA's global mode. Until that ends, it is an error for any other thread of
the process to allocate or free device memory, or to wait for the device.
"""

import contextlib
import threading
import weakref
from collections.abc import Generator
from typing import TypeVar

_T = TypeVar("_T")


class DeviceLock:
    """A readers-writer lock. A thread that holds it, in either way, may take `shared` again."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders: list[int] = []
        self._capturing = False  # Also set while a capture waits, to keep new holders out.
        self._tracked: list[weakref.ref[object]] = []

    @contextlib.contextmanager
    def shared(self) -> Generator[None]:
        """For any work that may touch the device."""
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._capturing or thread in self._holders)
            self._holders.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(thread)
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Generator[None]:
        """For a capture. It waits for the work that has begun, and holds up the rest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._capturing)
            self._capturing = True
            self._changed.wait_for(lambda: not self._holders)
            self._holders.append(threading.get_ident())
            alive = [reference() for reference in self._tracked]
        try:
            yield
        finally:
            with self._changed:
                self._holders.clear()
                self._capturing = False
                self._changed.notify_all()
            with self.shared():
                alive.clear()

    def track(self, owner: _T) -> _T:
        """Keeps `owner` alive through any capture. Its destructor frees device memory, takes no
        lock and can run on any thread.
        """
        with self._changed:
            self._tracked = [known for known in self._tracked if known() is not None]
            self._tracked.append(weakref.ref(owner))
        return owner


DEVICE_LOCK = DeviceLock()
