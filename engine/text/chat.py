"""From a conversation to a prompt, by the model's chat template; and from tokens back to text."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import jinja2.sandbox

from ...core.errors import InvalidInputError, PolicyError, UnsupportedError, listed
from ...core.text import Message
from .tokenizer import Tokenizer

ROLES = ("system", "user", "assistant")


class ChatTemplate:
    def __init__(
        self, source: str | None, names: Mapping[str, str], tokenizer: Tokenizer, *, images: bool
    ) -> None:
        """`names` are such as bos_token. With no template, a prompt is one message's bare text."""
        self._images = images and source is not None
        self._specials = [token.content for token in tokenizer.added.values() if token.special]
        # It came with a checkpoint, so it is no more trusted than the weights.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, ensure_ascii=False, **options
        )
        offered: dict[str, Any] = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern),
        }
        try:
            self._template = (
                None if source is None else environment.from_string(source, offered | dict(names))
            )
        except jinja2.TemplateError as error:
            raise PolicyError(f"the chat template can't be read: {error}") from None

    @property
    def present(self) -> bool:
        return self._template is not None

    def render(self, messages: Sequence[Message]) -> str:
        if not messages:
            raise InvalidInputError("there must be at least one message")
        for role, content, images in messages:
            if images and not self._images:
                raise UnsupportedError("this model takes no images")
            if role not in ROLES:
                raise InvalidInputError(f"a role is one of {listed(ROLES)}, not {role[:40]!r}")
            self.check_text(content)
        if self._template is None:
            if len(messages) > 1:
                raise UnsupportedError("this model has no chat template, so it takes one message")
            return messages[0].content
        try:
            return self._template.render(
                messages=[*map(self._for_template, messages)], add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            raise InvalidInputError(f"the chat template refuses these messages: {error}") from None

    def _for_template(self, message: Message) -> dict[str, Any]:
        parts = [{"type": "image"}] * len(message.images)
        parts.append({"type": "text", "text": message.content})
        return {"role": message.role, "content": parts if self._images else message.content}

    def check_text(self, text: str) -> None:
        """A user's text must not be able to end its turn, or begin another's."""
        if (special := next((s for s in self._specials if s in text), None)) is not None:
            raise InvalidInputError(
                f"the text holds {special!r}, which is one of the model's special tokens"
            )
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise InvalidInputError("the text isn't valid Unicode")


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


class TextStream:
    """Decodes tokens as they come. It holds back half characters, and a stop text's start."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._tokens: list[int] = []
        self._decoded = 0  # How many of them are in the text already; they are only context.
        self._held = ""
        self.stopped = False

    def add(self, tokens: Sequence[int], *, last: bool = False) -> str:
        if self.stopped:
            return ""
        self._tokens += tokens
        known, text = (
            self._tokenizer.decode(t) for t in (self._tokens[: self._decoded], self._tokens)
        )
        if last or (len(text) > len(known) and not text.endswith("\ufffd")):
            self._held += text[len(known) :]
            self._tokens = self._tokens[self._decoded :]
            self._decoded = len(self._tokens)
        if places := [self._held.index(stop) for stop in self._stop if stop in self._held]:
            self.stopped = True
            return self._held[: min(places)]
        ready = len(self._held)
        if not last:
            ready = next(
                (i for i in range(ready) if any(s.startswith(self._held[i:]) for s in self._stop)),
                ready,
            )
        released, self._held = self._held[:ready], self._held[ready:]
        return released
