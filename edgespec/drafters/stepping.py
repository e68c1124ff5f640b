"""A draft model's passes, where the host sees each token as it is drawn. N-grams help it in two ways.

A hint is a likely copy, read as further rows of a pass. Where the model agrees with it, one pass gives several tokens.
And a copy from text that the model skipped has its logit raised, which makes up for most of what reading would give.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol

import mlx.core as mx

from edgespec.drafters.cache import DraftCache
from edgespec.drafters.copying import Copy, as_text, best_copy
from edgespec.models.prompt import Prompt
from edgespec.models.protocols import Rows

_SEARCHED = 8192  # the latest tokens
_LONGEST_HINT = 5
_LEAST_HINT_CHANCE = 0.12  # a row costs about 0.07 of a pass, and the draft may end before it
_BOOST = 11.0  # is added to the logit of a copy that is certain


class OpenDraft(Protocol):
    """A draft being drawn, in the draft model's own tokens."""

    tokens: list[int]  # the sequence's, and then those drawn
    scored: int  # how many of the last tokens' rows `take` wants next

    @property
    def room(self) -> int:
        """About how many more tokens may be drawn."""

    def take(self, logits: mx.array) -> bool:
        """Draw from [scored, width] logits, and say whether another token is wanted. It may replace the last one."""

    def finish(self) -> None:
        """Hand over what was drawn."""


class Stepper:
    """One sequence's part in the passes. Its cache has caught up with all but the last few of the draft's tokens."""

    def __init__(self, cache: DraftCache, draft: OpenDraft, prompt: Prompt, *, settled: bool) -> None:
        """Unless they are `settled`, later text may change the sequence's last tokens."""
        self.cache, self.draft, self._prompt = cache, draft, prompt
        self._must_commit = settled or cache.model.trimmable
        self._first = max(0, len(draft.tokens) - _SEARCHED)
        self._text = as_text(draft.tokens[self._first :])
        self._copy = self._look_up()
        self._hint: list[int] = []

    def rows(self, *, alone: bool) -> Rows:
        """Those of its next pass. A batch has no cheap rows left for hints, and wrong rows must be easy to drop."""
        cache, draft = self.cache, self.draft
        self._hint = self._likely()[: draft.room - 1] if alone and cache.model.trimmable else []
        if cache.end > len(draft.tokens) - draft.scored:  # the last token was replaced
            cache.keep(len(draft.tokens) - draft.scored)
        return cache.rows(draft.tokens[cache.end :] + self._hint, self._prompt, draft.scored + len(self._hint))

    def take(self, logits: mx.array) -> bool:
        """Draw from the logits of those rows for as long as the hint is right, and say whether to go on."""
        cache, draft, start = self.cache, self.draft, 0
        if self._must_commit:
            cache.commit(less=len(self._hint))
            self._must_commit = False
        for hinted in [*self._hint, None]:
            length, end = len(draft.tokens), start + draft.scored
            goes_on = draft.take(self._boosted(logits[start:end] if self._hint else logits))
            if goes_on:
                self._copy, start = self._look_up(), end
            if not goes_on or draft.tokens[length:] != [hinted]:
                break
        if cache.model.trimmable:
            cache.trim(len(draft.tokens) - 1)
        return goes_on

    def _look_up(self) -> Copy | None:
        kept = len(self._text) - 1
        self._text = self._text[:kept] + as_text(self.draft.tokens[self._first + kept :])
        return best_copy(self._text, _LONGEST_HINT)

    def _likely(self) -> list[int]:
        if not self._copy:
            return []
        chances = accumulate(self._copy.confidence, mul)
        return self._copy.tokens[: sum(chance >= _LEAST_HINT_CHANCE for chance in chances)]

    def _boosted(self, logits: mx.array) -> mx.array:
        """A model that has read a copy's source knows better than the n-grams do."""
        copy = self._copy
        if not copy or self._first + copy.source > self.cache.start or copy.tokens[0] >= logits.shape[1]:
            return logits
        return logits.at[-1, copy.tokens[0]].add(_BOOST * copy.confidence[0])


def draw_drafts(steppers: Sequence[Stepper]) -> None:
    """Each pass serves all the sequences that still want a token."""
    going = list(steppers)
    while going:
        batch = [stepper.rows(alone=len(going) == 1) for stepper in going]
        logits = going[0].cache.model.runner.run(batch).logits
        assert logits is not None
        shares = logits.split(tuple(accumulate(rows.scored for rows in batch))[:-1]) if len(batch) > 1 else [logits]
        going = [stepper for stepper, own in zip(going, shares, strict=True) if stepper.take(own)]
    for stepper in steppers:
        stepper.draft.finish()
