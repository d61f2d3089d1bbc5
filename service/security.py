"""Who may call: tokens, TLS, and which addresses may be listened on."""

import errno
import hmac
import ipaddress
import socket
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import InvalidInputError, UnauthenticatedError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
            raise InvalidInputError(f"expected HOST:PORT, such as 127.0.0.1:7733, got {text!r}")
        return cls(host.strip("[]"), int(port))

    def is_loopback(self) -> bool:
        try:
            found = socket.getaddrinfo(self.host, self.port)
        except (OSError, UnicodeError) as error:
            raise InvalidInputError(f"the host {self.host!r} is unknown: {error}") from None
        return all(ipaddress.ip_address(info[4][0]).is_loopback for info in found)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InvalidInputError(
                f"{self.certificate} and {self.key} must be a PEM certificate and its "
                f"unencrypted key: {error}"
            ) from None
        return context


@dataclass(frozen=True, kw_only=True)
class Security:
    tokens: frozenset[str] = field(default=frozenset(), repr=False)
    """With none, anyone who can reach the port may use the models."""
    admin_tokens: frozenset[str] = field(default=frozenset(), repr=False)
    """With none, nobody may load or unload."""
    tls: Tls | None = None
    allow_unauthenticated: bool = False
    """Listen beyond loopback even with no tokens."""

    def __post_init__(self) -> None:
        if self.tokens & self.admin_tokens:
            raise InvalidInputError("the admin token must differ from the clients' tokens")
        if self.tls is not None:
            self.tls.context()

    def check_listening(self, address: Address) -> None:
        if not (address.is_loopback() or self.tokens or self.allow_unauthenticated):
            raise InvalidInputError(
                f"{address} can be reached from other machines. Give --token-file or set "
                "MOTORPOOL_TOKEN, or pass --allow-unauthenticated to let anyone use the server"
            )

    def refuse_web_pages(self, headers: Mapping[str, str], *, loopback: bool) -> None:
        """A page's requests say where they come from, or come under the page's own host name."""
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
            raise UnauthenticatedError("web pages may not call this server")
        if loopback and not self.tokens and not _is_local(headers.get("Host", "localhost")):
            raise UnauthenticatedError("with no token, the Host header must be a loopback address")

    def authenticate(self, authorization: str | None, *, admin: bool = False) -> None:
        """Takes the value of the Authorization header. An admin token opens every call."""
        if not admin and not self.tokens:
            return
        if admin and not self.admin_tokens:
            raise UnauthenticatedError("administration is off: the server has no admin token")
        scheme, _, token = (authorization or "").partition(" ")
        valid = self.admin_tokens if admin else self.tokens | self.admin_tokens
        if scheme.lower() != "bearer" or not _among(token.strip(), valid):
            raise UnauthenticatedError(f"this call needs a valid {'admin ' * admin}bearer token")


def cant_listen(address: Address, error: OSError | None = None) -> InvalidInputError:
    why = (
        error.strerror
        if error and error.errno != errno.EADDRINUSE
        else "is another server using it?"
    )
    return InvalidInputError(f"can't listen on {address}: {why}")


def _is_local(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        # openpi's client dials 0.0.0.0 by default. No page can be served under that name either.
        return name.lower() in ("localhost", "0.0.0.0") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _among(token: str, valid: Iterable[str]) -> bool:
    given = token.encode(errors="replace")
    return sum(hmac.compare_digest(given, known.encode()) for known in valid) > 0
