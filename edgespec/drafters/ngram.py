"""Drafting by copying what followed the same tokens earlier in the prompt or the reply, or in other replies."""

from collections.abc import Sequence
from itertools import accumulate, cycle, islice, takewhile
from operator import mul

from edgespec import limits
from edgespec.drafters.counts import EVEN_MATCH, RUN_SIZES, Counts
from edgespec.drafters.protocol import Context, DraftState, DraftWriter
from edgespec.models.memory import HostBytes
from edgespec.models.prompt import Prompt

_KEY_SIZES = (1, 2, 4, 8, 16)
_CANDIDATES = 6  # how many of a key's latest places are compared
_LONGEST_MATCH = 64
_MOST_COUNTED = 1024  # tokens at once, so that a long reply that is resumed holds up no other
_SHARED_BYTES = 2**24
_TOKEN_BYTES, _ALLOWANCE_BYTES = 4, 256  # the most that a character of the text, and an entry of a dict, take
_FIRST_PICTURE = 0x100000  # the characters from this one on stand for pictures


class NgramDrafter:
    name = identity = "ngram"
    taps: tuple[int, ...] = ()
    longest = limits.DRAFT_TOKENS
    size = 0.0
    free = True

    def __init__(self, shared_bytes: int = _SHARED_BYTES) -> None:
        """With no `shared_bytes`, each sequence copies only from itself."""
        self._counts, self.nbytes = Counts(shared_bytes) if shared_bytes else None, shared_bytes

    def begin(self) -> "NgramState":
        return NgramState(self._counts)


class NgramState(DraftState):
    """The tokens are kept as a string, with a character for each. `rfind` searches that so fast that no index pays."""

    def __init__(self, counts: Counts | None) -> None:
        self._counts, self._memory = counts, HostBytes()
        self._prompt: Prompt | None = None
        self._scope = ""
        self._counted = 0  # where the reply's uncounted tokens begin
        self._proposed: list[int] = []
        self._prediction: Sequence[int] = ()
        self._text = ""  # the prediction, and then the sequence
        self._allowance: dict[str, int] = {}  # for a key whose last copy went wrong: how much to copy next time
        self._last: tuple[str, int, list[int]] | None = None  # the latest copy: its key, its place and its tokens

    def bytes_for(self, tokens: int) -> int:
        return _TOKEN_BYTES * max(0, tokens - self._length) + _ALLOWANCE_BYTES

    def propose(self, context: Context, draft: DraftWriter) -> None:
        if context.prediction is not self._prediction:
            self._prediction, self._text, self._last = context.prediction, _as_text(context.prediction), None
        self._text += _as_text(context.prompt.content[self._length :])
        self._text += _as_text(context.tokens[self._length :])
        self._update_allowance()
        self._memory.set(_TOKEN_BYTES * len(self._text) + _ALLOWANCE_BYTES * len(self._allowance))
        if context.prompt is not self._prompt:
            self._prompt, self._scope, self._counted = context.prompt, context.scope, len(context.prompt)
        self._count([])
        guesses = [self._own_copy(draft.room)]
        if self._counts:
            guesses.append(self._counts.continuation(self._scope, self._latest(RUN_SIZES[0]), draft.room))
        self._proposed, confidence = max(guesses, key=lambda guess: sum(accumulate(guess[1], mul)))
        if self._proposed:
            draft.copy(self._proposed, confidence)

    def accept(self, count: int) -> None:
        """Count the accepted tokens now, since the reply may end here."""
        self._count(self._proposed[:count])

    def rewind(self, length: int) -> None:
        """What was counted stays so, since the model did say it."""
        if length < self._length:
            self._text, self._last = self._text[: len(self._prediction) + length], None

    def fork(self) -> "NgramState":
        fork = NgramState(self._counts)
        fork._prompt, fork._scope, fork._counted = self._prompt, self._scope, self._counted
        return fork

    @property
    def _length(self) -> int:
        return len(self._text) - len(self._prediction)

    def _latest(self, count: int) -> list[int]:
        return list(map(ord, self._text[-count:]))

    def _own_copy(self, most: int) -> tuple[list[int], list[float]]:
        """What followed the best earlier match in this sequence, and its confidence."""
        text = self._text
        key, ends = _earlier_places(text)
        if not ends:
            return [], []
        matches = [(_match_length(text, end), end) for end in ends]
        matched, source = max(matches)
        dissent = sum(length == matched and text[end] != text[source] for length, end in matches)
        count = min(most, self._allowance.get(key, limits.DRAFT_TOKENS))
        following = islice(cycle(text[source : source + count]), count)  # a copy that reaches the present repeats
        copy = list(takewhile(lambda token: token < _FIRST_PICTURE, map(ord, following)))
        self._last = (key, len(text), copy) if copy else None
        confidence = [(matched + i) / (matched + i + EVEN_MATCH) for i in range(len(copy))]
        if copy:
            confidence[0] /= 1 + dissent
        return copy, confidence

    def _count(self, accepted: list[int]) -> None:
        """Share the reply's new tokens, of which those just accepted are not in the text yet."""
        end = self._length + len(accepted)
        if self._counts and end > self._counted:
            new, self._counted = min(end - self._counted, _MOST_COUNTED), end
            self._counts.add(self._scope, self._latest(new + RUN_SIZES[0]) + accepted, new)

    def _update_allowance(self) -> None:
        """Compare the latest copy with the tokens that came, which works even if the target never verified it."""
        if self._last is None:
            return
        (key, place, copy), self._last = self._last, None
        came = self._text[place : place + len(copy)]
        right = next((i for i, character in enumerate(came) if ord(character) != copy[i]), None)
        if right is not None:
            self._allowance[key] = right + 1
        elif key in self._allowance:
            self._allowance[key] += len(came)


def _as_text(tokens: Sequence[int]) -> str:
    """A picture's rows are negative numbers, made from its digest."""
    return "".join([chr(token if 0 <= token < _FIRST_PICTURE else _FIRST_PICTURE + token % 2**16) for token in tokens])


def _earlier_places(text: str) -> tuple[str, list[int]]:
    """The longest key that ends the text and also came earlier, and the ends of its latest earlier places."""
    key, end = "", len(text) - 1
    for size in _KEY_SIZES:  # a key ends no later than a shorter one did, so the text is searched once in all
        if (start := text.rfind(text[-size:], 0, end)) < 0:
            break
        key, end = text[-size:], start + size
    ends = [end] if key else []
    while 0 < len(ends) < _CANDIDATES and (start := text.rfind(key, 0, ends[-1] - 1)) >= 0:
        ends.append(start + len(key))
    return key, ends


def _match_length(text: str, end: int) -> int:
    most = min(end, _LONGEST_MATCH)
    return next((back for back in range(most) if text[end - 1 - back] != text[-1 - back]), most)
