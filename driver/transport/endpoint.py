"""Where a server is, and how to talk to it."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from ...core.errors import InvalidInputError
from ...core.wire.tokens import TOKEN_VARIABLE, check_token, read_tokens

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):\d{1,5}")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """One server, or several replicas of it."""

    addresses: tuple[str, ...]
    model: str | None = None
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    root_certificates: bytes | None = field(default=None, repr=False)
    """In PEM. None for the system's."""
    timeout_s: float = 60.0
    """For one call, with its retries."""
    reconnect_s: float = 10.0
    """How much of that may go to waiting for a server that can't be reached."""
    compress: Literal["jpeg", "png"] | None = None
    """How to send the observations that the model declares as images."""
    transport: Literal["auto", "grpc"] = "auto"
    """With auto, predicts to a server on this machine take its Unix socket."""

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s <= 1e6 or not self.reconnect_s >= 0:
            raise InvalidInputError("timeout_s must be from 0 to 1e6, and reconnect_s 0 or more")
        if self.compress not in (None, "jpeg", "png"):
            raise InvalidInputError(f"compress must be 'jpeg' or 'png', not {self.compress!r}")
        if self.transport not in ("auto", "grpc"):
            raise InvalidInputError(f"transport must be 'auto' or 'grpc', not {self.transport!r}")

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.tls:
            return None
        try:
            pem = self.root_certificates
            context = ssl.create_default_context(
                cadata=None if pem is None else pem.decode("ascii", errors="ignore") or " "
            )
        except (ssl.SSLError, ValueError):
            raise InvalidInputError("tls_ca must be a file of PEM certificates") from None
        # As gRPC's own clients: the server's certificate may itself be the one that is trusted,
        # and it needn't have every extension that Python asks for from 3.13 on.
        context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
        context.set_alpn_protocols(["h2"])
        return context

    @classmethod
    def parse(
        cls,
        url: str,
        *,
        model: str | None = None,
        token: str | None = None,
        tls_ca: str | Path | None = None,
        **others: Any,
    ) -> Self:
        """From [grpc://|grpcs://]HOST:PORT[,HOST:PORT...][/ALIAS]. `tls_ca` implies TLS."""
        scheme, _, rest = url.strip().rpartition("://")
        hosts, _, alias = rest.partition("/")
        addresses = tuple(host.strip() for host in hosts.split(","))
        if scheme not in ("", "grpc", "grpcs") or not all(map(_ADDRESS.fullmatch, addresses)):
            raise InvalidInputError(f"expected HOST:PORT or grpc://HOST:PORT[/ALIAS], got {url!r}")
        try:
            roots = None if tls_ca is None else Path(tls_ca).read_bytes()
        except OSError as error:
            raise InvalidInputError(f"{tls_ca} can't be read: {error.strerror}") from None
        tokens = (
            [check_token(token.strip(), "token")] if token else read_tokens(None, TOKEN_VARIABLE)
        )
        return cls(
            addresses=addresses,
            model=model or alias.rstrip("/") or None,
            token=tokens[0] if tokens else None,
            tls=scheme == "grpcs" or roots is not None,
            root_certificates=roots,
            **others,
        )


def is_url(policy: str) -> bool:
    return "://" in policy
