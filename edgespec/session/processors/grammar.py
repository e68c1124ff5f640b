"""The logit processor that holds an answer to a grammar. Thinking before the answer stays free."""

import copy
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from edgespec.errors import InputError
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.grammars import matcher_failure
from edgespec.session.matching import CompiledGrammar, Cursor
from edgespec.session.processors.protocol import Ids, by_column, known
from edgespec.session.processors.thinking import Phase

_MOST_BLANK_TOKENS = 2  # between the end of thinking and the answer
_overruns: WeakKeyDictionary[Tokenizer, dict[str, list[int]]] = WeakKeyDictionary()


class Place:
    """The state after some tokens."""

    def __init__(self, grammar: CompiledGrammar, phase: Phase, cursor: Cursor | None, width: int) -> None:
        self._grammar, self._phase, self._width = grammar, phase, width
        self._cursor = cursor  # None while it thinks, and after a token that the grammar does not allow
        self._latest: tuple[int, Place] | None = None  # the drafter, the target and the commit all take this step

    @property
    def is_lost(self) -> bool:
        return self._cursor is None and self._phase.name == "answer"

    def after(self, token: int) -> "Place":
        if token in self._phase.tokenizer.end_tokens:
            return self
        if self._latest is None or self._latest[0] != token:
            phase = self._phase.after(token)
            self._latest = token, Place(self._grammar, phase, self._cursor_after(token, phase), self._width)
        return self._latest[1]

    def leave(self, token: int) -> "Place":
        """`after`, for a committed token. A fork that stays here must not keep every later place alive."""
        place, self._latest = self.after(token), None
        return place

    @cached_property
    def mask(self) -> np.ndarray:
        """[width + 1] of bool: the tokens that may come next. The last slot stands for ids past the width."""
        mask, phase = np.zeros(self._width + 1, bool), self._phase
        tokenizer = phase.tokenizer
        if self._cursor and self._cursor.allowed:
            mask[:-1] = np.frombuffer(self._cursor.allowed, np.uint8, self._width)
        if phase.name == "undecided":
            mask[tokenizer.encode(phase.opening[len(phase.text.lstrip()) :])[0]] = True
        elif phase.name == "thinking":
            mask[:-1] = True
            mask[_overrunning(phase)] = False  # an answer must be in tokens of its own
            mask[list(tokenizer.end_tokens)] = self._grammar.allows_nothing
        elif phase.name == "closed" and phase.count < _MOST_BLANK_TOKENS:
            mask[[tokenizer.encode(blank)[-1] for blank in ("\n", "\n\n")]] = True
        elif self.is_lost:
            mask[:] = True  # no token of such a row is ever emitted
        return mask

    def require_mask(self) -> None:
        """Raise llguidance's error, if it gives up here."""
        if self._cursor and not self._cursor.allowed and self._cursor.problem:
            raise matcher_failure(self._cursor.problem)

    @property
    def forced(self) -> list[int]:
        return self._cursor.forced if self._cursor and self._phase.name == "answer" else []

    def _cursor_after(self, token: int, phase: Phase) -> Cursor | None:
        if phase.name == "closed":
            return Cursor(self._grammar)
        if phase.name == "thinking" or self._cursor is None:
            return None
        return self._cursor.after(token)


class Grammar:
    """Each row's mask depends only on the tokens before it, so a draft changes no token."""

    needs_sync = True

    def __init__(self, grammar: CompiledGrammar, phase: Phase, width: int) -> None:
        """`phase` is that of the reply's first token."""
        self._first = lambda: Place(grammar, phase, None if phase.name == "thinking" else Cursor(grammar), width)
        self._place = self._first()
        self._tokens: list[int] = []

    def adjust(self, logits: mx.array, draft: mx.array, first: int, ids: Ids | None = None) -> mx.array:
        self._place.require_mask()  # a failure after a draft token only leaves its row empty
        places = [self._place]
        for token in known(draft, first + len(logits) - 1):
            places.append(places[-1].after(token))
        masks = np.stack([place.mask for place in places[first:]])
        bans = mx.array(np.where(masks, np.float32(0), np.float32(-np.inf)))
        return logits.astype(mx.float32) + by_column(bans, logits.shape[1], ids)

    def allowed(self, draft: list[int]) -> int:
        place = self._place
        for index, token in enumerate(draft):
            if not place.mask[min(token, len(place.mask) - 1)]:
                return index
            place = place.after(token)
        return len(draft)

    def forced(self) -> list[int]:
        return self._place.forced

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if (place := self._place.leave(token)).is_lost:
                raise InputError(
                    "The reply so far does not match the schema, regex or tool_choice, so it cannot go on."
                )
            self._place = place
            self._tokens.append(token)

    def rewind(self, count: int) -> None:
        if count < len(self._tokens):
            kept, self._tokens, self._place = self._tokens[:count], [], self._first()
            self.advance(kept)

    def fork(self) -> "Grammar":
        fork = copy.copy(self)
        fork._tokens = self._tokens.copy()
        return fork


def _overrunning(phase: Phase) -> list[int]:
    """The tokens that would complete a closing mark that has been begun, and run on into the answer."""
    tokenizer, closing = phase.tokenizer, phase.closing
    begun = next(size for size in range(len(closing) - 1, -1, -1) if phase.text.endswith(closing[:size]))
    rest, found = closing[begun:], _overruns.setdefault(tokenizer, {})
    if rest not in found:
        longer = [token for text, token in tokenizer.table.items() if text.startswith(rest) and text != rest]
        found[rest] = [token for token in longer if tokenizer.decode([token])[len(rest) :].strip("\n")]
    return found[rest]
