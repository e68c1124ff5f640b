"""Drafting by copying what followed the same tokens earlier in the prompt or the reply, or in other replies."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from edgespec import limits
from edgespec.drafters.copying import as_text, best_copy
from edgespec.drafters.counts import RUN_SIZES, Counts
from edgespec.drafters.protocol import Context, DraftState, DraftWriter
from edgespec.models.memory import HostBytes
from edgespec.models.prompt import Prompt

_MOST_COUNTED = 1024  # tokens at once, so that a long reply that is resumed holds up no other
_SHARED_BYTES = 2**24
_TOKEN_BYTES, _ALLOWANCE_BYTES = 4, 256  # the most that a character of the text, and an entry of a dict, take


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
            self._prediction, self._text, self._last = context.prediction, as_text(context.prediction), None
        self._text += as_text(context.prompt.content[self._length :])
        self._text += as_text(context.tokens[self._length :])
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
        self._last = None
        if not (copy := best_copy(self._text, most)):
            return [], []
        count = self._allowance.get(copy.key, most)
        self._last = (copy.key, len(self._text), copy.tokens[:count])
        return copy.tokens[:count], copy.confidence[:count]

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
