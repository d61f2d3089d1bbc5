"""Socket options and addresses that the server and the client share."""

import contextlib
import socket
import sys
from typing import Any

_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def keep_alive(peer: Any) -> None:
    """Has the kernel notice a TCP peer that has vanished. A PING would need the peer's program to
    answer, which a blocking client can't do between its calls.
    """
    with contextlib.suppress(OSError):  # It has gone already.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def connect_unix(name: str) -> socket.socket:
    """To a name in Linux's abstract namespace. It never waits: it connects at once, or fails."""
    if sys.platform != "linux":
        raise ConnectionRefusedError
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)  # Or what the system allows.
        peer.connect(f"\0{name}")
    except OSError:
        peer.close()
        raise
    return peer
