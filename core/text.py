"""The contract for a served language model: generating text, and scoring options."""

import abc
import numbers
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import InvalidInputError, TooLargeError, UnsupportedError
from .model import RuntimeModel
from .rows import Prediction, PredictRequest, Usage
from .specs import ModelSpec

MAX_OPTIONS = 256
MAX_STOPS = 16
MAX_IMAGES = 256


class Message(NamedTuple):
    role: str
    """One of system, user and assistant."""
    content: str
    images: Sequence[bytes] = ()
    """JPEG or PNG files, which come before the content."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int = 256
    """The most tokens to generate."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    """Draw from only this many of the likeliest tokens."""
    top_p: float = 1.0
    """Draw from only the likeliest tokens that make up this share."""
    seed: int | None = None
    """Without one, the draws are fresh."""
    stop: tuple[str, ...] = ()
    """The text ends before the first of these."""

    def __post_init__(self) -> None:
        for name, sound, wanted in (
            ("max_tokens", _is_whole(self.max_tokens, 1, 2**31), "a whole number from 1"),
            ("temperature", 0 <= self.temperature <= 100, "from 0 to 100"),
            (
                "top_k",
                self.top_k is None or _is_whole(self.top_k, 1, 2**31),
                "a whole number from 1",
            ),
            ("top_p", 0 < self.top_p <= 1, "above 0, up to 1"),
            ("seed", self.seed is None or _is_whole(self.seed, 0, 2**64), "from 0 to 2^64 - 1"),
            (
                "stop",
                not isinstance(self.stop, str) and all(self.stop) and len(self.stop) <= MAX_STOPS,
                f"a list of up to {MAX_STOPS} texts, none of them empty",
            ),
        ):
            if not sound:
                raise InvalidInputError(f"{name} must be {wanted}, not {getattr(self, name)!r:.80}")


def _is_whole(value: object, low: int, high: int) -> bool:
    return isinstance(value, numbers.Integral) and low <= int(value) < high


@dataclass(frozen=True)
class Piece:
    """Some generated text. The last piece, which may be empty, also has the other fields."""

    text: str
    finish: str | None = None
    """Why it ended: eos, stop or length."""
    usage: Usage = field(default_factory=Usage)
    version: str = ""


@dataclass(frozen=True)
class OptionScores:
    probabilities: Sequence[float]
    conditional: bool
    """If true, the probabilities are given that the answer is an option, and add up to 1. If not,
    `none_of_them` has the rest.
    """
    none_of_them: float
    temperature: float
    """The calibration that the model's profile declares."""
    usage: Usage = field(default_factory=Usage)
    version: str = ""


class TextModel(RuntimeModel):
    """A language model. It is served under an alias as a policy is, but gives no actions."""

    spec = ModelSpec(stateful=False, seeded=False)

    async def predict(self, request: PredictRequest) -> Prediction:
        raise UnsupportedError("this is a language model: it generates text, and gives no actions")

    def observe_tokenizer(self, on_hit: Callable[[], None], on_miss: Callable[[], None]) -> None:
        """Registers callbacks for the tokenizer's cache, if any. Any thread may call them."""

    @abc.abstractmethod
    def generate(self, messages: Sequence[Message], sampling: Sampling) -> AsyncGenerator[Piece]:
        """The assistant's next turn. Closing the generator frees all that it held."""

    @abc.abstractmethod
    async def score(
        self, messages: Sequence[Message], options: Sequence[str], *, conditional: bool
    ) -> OptionScores:
        """How likely each option is to be the whole of the assistant's next turn."""


def check_options(options: Sequence[str]) -> None:
    if len(options) > MAX_OPTIONS:
        raise TooLargeError(f"{MAX_OPTIONS} options may be scored at once, not {len(options)}")
    if (
        isinstance(options, str)
        or not options
        or not all(options)
        or len(set(options)) < len(options)
    ):
        raise InvalidInputError("options must be a list of different texts, none of them empty")
