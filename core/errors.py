"""The error taxonomy. Each front maps every kind to its own statuses."""

import difflib
import enum
from collections.abc import Iterable
from typing import ClassVar


class ErrorKind(enum.Enum):
    INVALID_INPUT = enum.auto()
    UNSUPPORTED = enum.auto()
    UNKNOWN_MODEL = enum.auto()
    EPISODE_LOST = enum.auto()
    ROUTE_LOST = enum.auto()
    UNAUTHENTICATED = enum.auto()
    TOO_LARGE = enum.auto()
    OVERLOADED = enum.auto()
    DEADLINE_EXCEEDED = enum.auto()
    BROKEN_REPLY = enum.auto()
    BACKEND_FAILED = enum.auto()


class MotorpoolError(Exception):
    """Every error that motorpool raises on purpose. Its message is fit to show to a user."""


class PolicyError(MotorpoolError):
    """A policy can't be loaded as it stands."""


class UnreachableError(MotorpoolError):
    """No motorpool server answers at the address."""


class RequestError(MotorpoolError):
    """Why a call, or one row of it, failed. These travel on the wire."""

    kind: ClassVar[ErrorKind]


class InvalidInputError(RequestError):
    """The input is malformed, or doesn't fit the model."""

    kind = ErrorKind.INVALID_INPUT


class UnsupportedError(RequestError):
    """The request is well formed, but this model can't serve it rightly."""

    kind = ErrorKind.UNSUPPORTED


class UnknownModelError(RequestError):
    """No model is served under the alias."""

    kind = ErrorKind.UNKNOWN_MODEL


class EpisodeLostError(RequestError):
    """The model doesn't hold the episode, or its steps have a gap. Start a new episode."""

    kind = ErrorKind.EPISODE_LOST


class RouteLostError(EpisodeLostError):
    """The route is gone, and its episodes with it."""

    kind = ErrorKind.ROUTE_LOST


class UnauthenticatedError(RequestError):
    """The call has no valid token."""

    kind = ErrorKind.UNAUTHENTICATED


class TooLargeError(RequestError):
    """The request is over a limit, and would be again."""

    kind = ErrorKind.TOO_LARGE


class OverloadedError(RequestError):
    """There is no room now. Nothing was changed, so the request can be sent again."""

    kind = ErrorKind.OVERLOADED

    def __init__(self, message: str, retry_after_ms: int = 0) -> None:
        super().__init__(message)
        self.retry_after_ms = retry_after_ms


class DeadlineExceededError(RequestError):
    """No answer came in time. The step may have been taken; sending it again is safe."""

    kind = ErrorKind.DEADLINE_EXCEEDED


class BrokenReplyError(RequestError):
    """The model answered with something that must not reach a robot."""

    kind = ErrorKind.BROKEN_REPLY


class BackendFailedError(RequestError):
    """The model raised an error."""

    kind = ErrorKind.BACKEND_FAILED


ERROR_TYPES: dict[ErrorKind, type[RequestError]] = {
    error.kind: error for error in (*RequestError.__subclasses__(), RouteLostError)
}


def kind_of(error: MotorpoolError) -> ErrorKind:
    return error.kind if isinstance(error, RequestError) else ErrorKind.BACKEND_FAILED


def listed(names: Iterable[str]) -> str:
    """Names, quoted and joined for a message."""
    return ", ".join(map(repr, names)) or "none"


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likeliest meant, and all the choices."""
    known = sorted(known)
    close = difflib.get_close_matches(name[:200], known, n=1)
    return (f"did you mean {close[0]!r}? The" if close else "the") + f" choices are {listed(known)}"
