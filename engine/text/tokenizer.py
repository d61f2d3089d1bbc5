"""A tokenizer.json, under `tokenizers` 1 or the 0.2x that transformers still requires."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from ...core.specs import Array


class AddedToken(NamedTuple):
    content: str
    special: bool
    normalized: bool
    single_word: bool


class Tokenizer:
    def __init__(self, definition: str) -> None:
        settings = json.loads(definition) | {"truncation": None, "padding": None}
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        self._compiled = hasattr(loaded, "compile")
        self._tokenizer = loaded.compile() if self._compiled else loaded
        self.added = {
            self._tokenizer.token_to_id(token["content"]): AddedToken(
                *map(token.get, AddedToken._fields)
            )
            for token in settings.get("added_tokens") or ()
        }
        """The tokens that are matched in the text before the model runs, by id."""

    def encode(self, text: str, *, wrap: bool = False) -> Array:
        """int32 ids. With `wrap`, in the BOS and EOS that the post-processor adds."""
        encoding = self._tokenizer.encode(text, add_special_tokens=wrap)
        ids = np.from_dlpack(encoding.ids_dlpack) if self._compiled else encoding.ids
        return np.array(ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)
