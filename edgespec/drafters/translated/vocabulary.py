"""Two tokenizers' tokens as text, and what the tokens of one say about those of the other."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import mlx.core as mx
import numpy as np

from edgespec.errors import ModelError
from edgespec.models.model import Model

REPLACEMENT = "\ufffd"  # what some of the bytes of a character are decoded as
_LEAD = "\x01"  # merges with nothing. Text goes after it, since many tokenizers add or drop a space at the very start
_LAST_CHARACTER = "\U0010ffff"
_KEPT_BOUNDARIES = 4096


class Vocabulary:
    """Encodes and decodes text that stands in the middle of a document."""

    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        if tokenizer.pipeline is None:
            raise ModelError(f"{model.name} has no tokenizer.json, without which drafts cannot be translated.")
        self._backend = tokenizer.pipeline
        self._lead: list[int] = self._backend.encode(_LEAD, add_special_tokens=False).ids
        self._lead_length = len(self._backend.decode(self._lead, skip_special_tokens=False))
        controls = sorted((text for text, special in tokenizer.added.items() if special), key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._size = model.vocabulary
        # Empty for a control token, and for an id that is not in use.
        self.texts = [self.decode([token]) for token in range(self._size)]
        for token in (*(tokenizer.table[text] for text in controls), *tokenizer.end_tokens):
            if token < self._size:
                self.texts[token] = ""
        # Of two tokens with one text, the earlier is a fallback for a single byte.
        self.ids = {text: token for token, text in enumerate(self.texts) if text and REPLACEMENT not in text}
        self.others = {  # control tokens and parts of characters, by their names in the tokenizer
            name: token
            for name, token in tokenizer.table.items()
            if token < self._size and (not self.texts[token] or REPLACEMENT in self.texts[token])
        }
        self._sorted = sorted(self.ids)

    def encode(self, text: str) -> list[int]:
        ids = self._backend.encode(_LEAD + text, add_special_tokens=False).ids[len(self._lead) :]
        return [token for token in ids if token < self._size]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode([*self._lead, *tokens], skip_special_tokens=False)[self._lead_length :])

    def without_controls(self, text: str) -> str:
        return self._controls.sub("", text)

    def text_of(self, token: int) -> str:
        return self.texts[token] if token < self._size else ""

    def endings(self, text: str) -> list[str]:
        """All that can be added to some text to make it a token."""
        return [self._sorted[index][len(text) :] for index in self._longer(text)]

    def has_endings(self, text: str) -> bool:
        return bool(self._longer(text))

    def _longer(self, text: str) -> range:
        if not text:
            return range(0)
        return range(bisect_right(self._sorted, text), bisect_right(self._sorted, text + _LAST_CHARACTER))


@dataclass(frozen=True, eq=False)
class TokenBoundary:
    """The place where the target's last token ends, which need not be where one of the draft model's would."""

    longer: np.ndarray  # own tokens that begin as the last own token does, and may stand in its place
    ruled_out: np.ndarray  # own tokens that cannot come next, or the target's last token would have taken them in


class VocabularyMap:
    """From a draft model's own vocabulary to the target's."""

    def __init__(self, model: Model, target: Model) -> None:
        self.own, self.target = Vocabulary(model), Vocabulary(target)
        # Noise is keyed by the target's id. A token that the target lacks gets an id past all of the target's.
        matches = {token: self.target.ids[text] for text, token in self.own.ids.items() if text in self.target.ids}
        for name, token in self.own.others.items():
            if name in self.target.others:
                matches[token] = self.target.others[name]
        ids = [matches.get(token, target.width + token) for token in range(model.vocabulary)]
        self.ids = mx.array(ids, mx.int32)
        self.own_token = {theirs: token for token, theirs in enumerate(ids)}
        self.boundary = lru_cache(_KEPT_BOUNDARIES)(self._boundary)

    def _boundary(self, own_last: int, anchor: int) -> TokenBoundary:
        own, last = self.own, self.own.text_of(own_last)
        taken_in = set(self.target.endings(self.target.text_of(anchor)))
        possible = [
            ending
            for ending in own.endings(last)
            if not any(ending[:length] in taken_in for length in range(len(ending), 0, -1))
        ]
        return TokenBoundary(
            longer=np.array([own.ids[last + ending] for ending in possible], np.int32),
            ruled_out=np.array([own.ids[ending] for ending in taken_in if ending in own.ids], np.int32),
        )
