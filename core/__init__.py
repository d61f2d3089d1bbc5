"""The contract between whatever asks for actions and whatever answers. It needs NumPy alone."""

from .errors import (
    BackendFailedError,
    BrokenReplyError,
    DeadlineExceededError,
    EpisodeLostError,
    ErrorKind,
    InvalidInputError,
    MotorpoolError,
    OverloadedError,
    PolicyError,
    RequestError,
    RouteLostError,
    TooLargeError,
    UnauthenticatedError,
    UnknownModelError,
    UnreachableError,
    UnsupportedError,
)
from .ids import EPISODE_ID, new_episode_ids
from .mock import MockModel
from .model import RuntimeModel
from .rows import History, Prediction, PredictRequest, RowFault, Timing, Usage
from .specs import UNNAMED, ModelSpec, Playback, Spaces, TensorSpec

__all__ = [
    "EPISODE_ID",
    "UNNAMED",
    "BackendFailedError",
    "BrokenReplyError",
    "DeadlineExceededError",
    "EpisodeLostError",
    "ErrorKind",
    "History",
    "InvalidInputError",
    "MockModel",
    "ModelSpec",
    "MotorpoolError",
    "OverloadedError",
    "Playback",
    "PolicyError",
    "PredictRequest",
    "Prediction",
    "RequestError",
    "RouteLostError",
    "RowFault",
    "RuntimeModel",
    "Spaces",
    "TensorSpec",
    "Timing",
    "TooLargeError",
    "UnauthenticatedError",
    "UnknownModelError",
    "UnreachableError",
    "UnsupportedError",
    "Usage",
    "new_episode_ids",
]
