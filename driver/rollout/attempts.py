"""Decides what an error means for its episode: run it again, score it as failed, or give it up."""

from collections import Counter
from dataclasses import dataclass

from ..results.records import EpisodeResult
from ..results.scores import count_cause
from .messages import Blame, Setback

_SHARED_ERRORS_BEFORE_RUNNING_ALONE = 2


@dataclass(slots=True)
class _Past:
    attempts: int = 0
    shared: int = 0
    cause: str = ""
    own_error: tuple[str, int] | None = None
    """The kind and step of the last error that was the episode's own."""


class Attempts:
    def __init__(self, *, retries: int) -> None:
        self._retries = retries
        self._troubled: dict[int, _Past] = {}
        self.setbacks = Counter[str]()
        """Every cause so far, whether or not its episode has since been scored."""

    def judge(
        self, setback: Setback, *, reproducible: bool, env_works: bool
    ) -> EpisodeResult | None:
        """The episode as a failure, if its error has recurred (at the same step, in a reproducible
        run). Otherwise it counts the attempt and returns None.

        An env that raises at its first step is taken to be broken, unless other episodes have
        finished.
        """
        result = setback.result
        error = (setback.kind, result.steps if reproducible else 0)
        past = self._troubled.get(result.number)
        own = setback.blame == "episode" and (env_works or result.steps > 0 or not setback.in_env)
        if own and past is not None and past.own_error == error:
            return result
        self.charge(result.number, setback.blame, str(result.error))
        if setback.blame == "episode":
            self._troubled[result.number].own_error = error
        return None

    def charge(self, index: int, blame: Blame, cause: str) -> None:
        past = self._troubled.setdefault(index, _Past())
        past.attempts += 1
        past.shared += blame == "shared"
        past.cause = cause
        count_cause(self.setbacks, cause)

    def settle(self, index: int) -> None:
        self._troubled.pop(index, None)

    def cause(self, index: int) -> str | None:
        return self._troubled[index].cause if index in self._troubled else None

    def given_up(self) -> list[int]:
        return [index for index, past in self._troubled.items() if past.attempts > self._retries]

    def suspects(self) -> list[int]:
        """Episodes that keep failing together. Run alone, only the one at fault will fail."""
        return [
            index
            for index, past in self._troubled.items()
            if past.shared >= _SHARED_ERRORS_BEFORE_RUNNING_ALONE
        ]
