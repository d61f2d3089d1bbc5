"""Version 0.1.0's clients. They are called as ours are, in an environment that has that version."""

from .ours import connect, connect_async

__all__ = ["connect", "connect_async"]
