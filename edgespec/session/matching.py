"""llguidance's matchers, kept apart from one another's failures.

All copies of a matcher share one lexer, whatever `deep_copy` suggests. The lexer keeps every state that any copy has
visited, and once it passes a limit, it fails for them all. So a failure may come from a draft, from another request or
from a reply's own past, and counts only if it happens again with a new lexer.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LEXER_STATES = 1_000_000  # a string of bounded length needs one for each byte that it has so far
_FUEL_PER_MASK = 2_000_000  # about 0.2 s; a tenth of this is too little for "at most 20 words"
_REPLAY_STEP = 256  # tokens between masks, since only a mask gives the lexer new fuel

_Result = TypeVar("_Result")
_History = tuple["_History", int] | None


class CompiledGrammar:
    """A grammar for one vocabulary. `first` is a matcher at its start, which is only ever copied."""

    def __init__(self, vocabulary: "LLTokenizer", grammar: str) -> None:
        self._vocabulary, self._grammar = vocabulary, grammar
        self.renew()
        self.allows_nothing = self.first.deep_copy().is_accepting()  # so a reply may end before its answer

    def renew(self) -> None:
        """Compile the grammar again, for a new lexer."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_lexer_states=_LEXER_STATES, step_lexer_fuel=_FUEL_PER_MASK, verbose_errors=False)
        self.first = LLMatcher(self._vocabulary, self._grammar, log_level=0, limits=limits)


class Cursor:
    """A position in a grammar. Its matcher is never advanced or rolled back, so no mask can be stale."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.problem: str | None = None  # llguidance's words, once it has given up here
        self._grammar, self._first = grammar, grammar.first
        self._matcher = self._first.deep_copy()
        self._history: _History = None

    @cached_property
    def allowed(self) -> bytes | None:
        """A byte for each token, which is not zero if it may come next. None if there is a `problem`."""
        return self._attempt(lambda matcher: matcher.compute_logit_bias())

    @cached_property
    def forced(self) -> list[int]:
        """The next tokens, for as long as there is no choice."""
        return (self.allowed and self._attempt(lambda matcher: matcher.compute_ff_tokens())) or []

    def after(self, token: int) -> "Cursor | None":
        """None if the grammar does not allow the token. A cursor with a `problem` stays where it is."""
        matcher = self._attempt(lambda matcher: _advanced(matcher, token))
        if matcher is None and any((self.allowed or b"")[token : token + 1]):  # so the lexer failed without a word
            self._grammar.renew()
            matcher = self._attempt(lambda matcher: _advanced(matcher, token))
        if matcher is None:
            return self if self.problem else None
        cursor = Cursor(self._grammar)
        cursor._first, cursor._matcher, cursor._history = self._first, matcher, (self._history, token)
        return cursor

    def _attempt(self, step: Callable[["LLMatcher"], _Result]) -> _Result | None:
        if self.problem:
            return None
        for _ in range(2):
            if self._first is not self._grammar.first:
                self._replay()
            result = step(self._matcher)
            if not self._matcher.is_error():
                return result
            self._grammar.renew()
        self.problem = self._matcher.get_error()
        return None

    def _replay(self) -> None:
        """Come to the same position with the grammar's present lexer."""
        tokens, history = [], self._history
        while history:
            history, token = history
            tokens.append(token)
        tokens.reverse()
        self._first = self._grammar.first
        self._matcher = self._first.deep_copy()
        for start in range(0, len(tokens), _REPLAY_STEP):
            self._matcher.compute_bitmask()
            self._matcher.consume_tokens(tokens[start : start + _REPLAY_STEP])


def _advanced(matcher: "LLMatcher", token: int) -> "LLMatcher | None":
    copy = matcher.deep_copy()
    return copy if copy.try_consume_tokens([token]) else None
