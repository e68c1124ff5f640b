"""Drafting by copying what followed the same tokens earlier in the prompt or the reply, or in other replies."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul

from edgespec import limits
from edgespec.drafters.counts import EVEN_MATCH, RUN_SIZES, Counts
from edgespec.drafters.protocol import Context, DraftWriter
from edgespec.models.prompt import Prompt
from edgespec.models.protocols import Arrays

_KEY_SIZES = (16, 8, 4, 2, 1)
_CANDIDATES = 6  # how many of a key's latest places are compared
_LONGEST_MATCH = 64
_SHARED_BYTES = 2**24


class NgramDrafter:
    name = identity = "ngram"
    taps: tuple[int, ...] = ()
    longest = limits.DRAFT_TOKENS
    size = 0.0
    free = True

    def __init__(self, shared_bytes: int = _SHARED_BYTES) -> None:
        """With no `shared_bytes`, each sequence copies only from itself."""
        self._counts = Counts(shared_bytes) if shared_bytes else None

    def begin(self) -> "NgramState":
        return NgramState(self._counts)


class NgramState:
    """An index from each run of tokens to the places where it ended. A round's cost does not grow with the context."""

    def __init__(self, counts: Counts | None) -> None:
        self._counts = counts
        self._prompt: Prompt | None = None
        self._counted: int | None = None  # where the reply's uncounted tokens begin; None if it has no part in counts
        self._proposed: list[int] = []
        self._prediction: Sequence[int] = ()
        self._tokens: list[int] = []  # the prediction, and then the sequence
        self._ends: dict[int, list[int]] = {}
        self._allowance: dict[int, int] = {}  # for a key whose last copy went wrong: how much to copy next time
        self._last: tuple[int, int, list[int]] | None = None  # the latest copy: its key, its place and its tokens

    def backlog(self, context: Context) -> int:
        return 0

    def propose(self, context: Context, draft: DraftWriter) -> None:
        tokens = self._tokens
        if context.prediction != self._prediction:
            self._forget(0)
            self._prediction = context.prediction
            self._index(context.prediction)
        self._index(context.prompt.content[len(tokens) - len(self._prediction) :])  # a picture's rows are negative
        self._index(context.tokens[len(tokens) - len(self._prediction) :])
        self._judge_last_copy()
        if context.prompt is not self._prompt:
            self._prompt = context.prompt
            self._counted = len(context.prompt) if self._counts and self._counts.admits(self._prompt.content) else None
        self._count([])
        guesses = [self._own_copy(draft.room)]
        if self._counts and self._counted is not None:
            guesses.append(self._counts.continuation(tokens[-RUN_SIZES[0] :], draft.room))
        self._proposed, confidence = max(guesses, key=lambda guess: sum(accumulate(guess[1], mul)))
        if self._proposed:
            draft.copy(self._proposed, confidence)

    def accept(self, count: int) -> None:
        """A reply may end here. Else the next proposal judges this one, which also works if it was not verified."""
        self._count(self._proposed[:count])

    def rewind(self, length: int) -> None:
        """What was counted stays so, since the model did say it."""
        self._forget(len(self._prediction) + length)

    def fork(self) -> "NgramState":
        fork = NgramState(self._counts)
        fork._prompt, fork._counted = self._prompt, self._counted
        return fork

    def export(self) -> Arrays:
        """Nothing: the index is quicker to build than to read."""
        return {}

    def load(self, arrays: Arrays) -> None:
        """See `export`."""

    def _own_copy(self, most: int) -> tuple[list[int], list[float]]:
        """What followed the best earlier match in this sequence, and its confidence."""
        tokens = self._tokens
        key = next((key for key in self._keys() if key in self._ends), None)
        if key is None:
            return [], []
        matches = [(self._match_length(end), end) for end in self._ends[key][-_CANDIDATES:]]
        matched, source = max(matches)
        dissent = sum(length == matched and tokens[end] != tokens[source] for length, end in matches)
        count = min(most, self._allowance.get(key, limits.DRAFT_TOKENS))
        # A copy that reaches the present goes on into itself.
        copy = [tokens[source + i % (len(tokens) - source)] for i in range(count)]
        copy = list(takewhile(lambda token: token >= 0, copy))
        self._last = (key, len(tokens), copy) if copy else None
        confidence = [(matched + i) / (matched + i + EVEN_MATCH) for i in range(len(copy))]
        if copy:
            confidence[0] /= 1 + dissent
        return copy, confidence

    def _count(self, accepted: list[int]) -> None:
        """Share the reply's new tokens, of which those just accepted are not indexed yet."""
        if self._counts is None or self._counted is None:
            return
        first = len(self._prediction) + self._counted
        start = max(0, min(first, len(self._tokens)) - RUN_SIZES[0])
        recent = self._tokens[start:] + accepted
        for at in range(first - start, len(recent)):
            self._counts.add(recent[max(0, at - RUN_SIZES[0]) : at], recent[at])
            self._counted += 1

    def _index(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for run in self._keys():
                self._ends.setdefault(run, []).append(len(self._tokens))
            self._tokens.append(token)

    def _forget(self, start: int) -> None:
        while len(self._tokens) > start:
            self._tokens.pop()
            self._last = None
            for key in self._keys():
                self._ends[key].pop()
                if not self._ends[key]:
                    del self._ends[key]
                    self._allowance.pop(key, None)

    def _keys(self) -> Sequence[int]:
        """The keys of the runs that end with the last token, longest first."""
        return [hash(tuple(self._tokens[-size:])) for size in _KEY_SIZES if size <= len(self._tokens)]

    def _match_length(self, end: int) -> int:
        tokens, most = self._tokens, min(end, _LONGEST_MATCH)
        return next((back for back in range(most) if tokens[end - 1 - back] != tokens[-1 - back]), most)

    def _judge_last_copy(self) -> None:
        if self._last is None:
            return
        key, place, copy = self._last
        self._last = None
        came = self._tokens[place : place + len(copy)]
        right = next((i for i, token in enumerate(came) if token != copy[i]), None)
        if right is not None:
            self._allowance[key] = right + 1
        elif key in self._allowance:
            self._allowance[key] += len(came)
