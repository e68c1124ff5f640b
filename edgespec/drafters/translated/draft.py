"""One draft, written in the draft model's tokens and handed over in the target's."""

import math
from bisect import bisect_right
from itertools import accumulate

import mlx.core as mx
import numpy as np

from edgespec import limits
from edgespec.drafters.protocol import DraftWriter
from edgespec.drafters.translated.transcript import Transcript
from edgespec.drafters.translated.vocabulary import REPLACEMENT, TokenBoundary, VocabularyMap

STEPS_PER_TOKEN = 4  # the most of the draft model's tokens that one of the target's is expected to take
_WORTH_FINISHING = 0.3  # the chance of a draft from which one more step is spent on its last token


class TranslatedDraft:
    """An `OpenDraft` whose tokens are translated as they are drawn."""

    def __init__(self, vocabularies: VocabularyMap, transcript: Transcript, anchor: int, draft: DraftWriter) -> None:
        self._vocabularies, self._draft = vocabularies, draft
        self.tokens = transcript.tokens.copy()
        self._boundary: TokenBoundary | None = vocabularies.boundary(self.tokens[-1], anchor)  # until the first step
        may_heal = len(self.tokens) > max(1, transcript.stable) and self._boundary.longer.size > 0
        self.scored = 2 if may_heal else 1
        self._first = len(self.tokens)  # where the drawn tokens begin
        self._known = 0  # characters of their text that the target has already
        self._steps: list[tuple[int, float]] = []  # for each: where its text begins in the draft's, and its chance
        self._most_steps = min(STEPS_PER_TOKEN * draft.room, limits.DRAFT_TOKENS)
        self._text = ""
        self._guesses: list[int] = []  # the target's tokens for that text
        self._confidence: list[float] = []

    @property
    def room(self) -> int:
        return min(self._most_steps - len(self._steps), self._draft.room + 1 - len(self._guesses))

    def finish(self) -> None:
        self._draft.copy(self._guesses, self._confidence)

    def take(self, logits: mx.array) -> bool:
        """Draw a token from [scored, width] logits, and say whether another is wanted."""
        logits = logits[:, : self._vocabularies.ids.size]
        boundary, self._boundary, self.scored = self._boundary, None, 1
        token, chance = self._draw_first(logits, boundary) if boundary else self._draw(logits)
        if token is None or not self._vocabularies.own.text_of(token):
            return False
        self.tokens.append(token)
        self._steps.append((len(self._text), chance))
        text = self._vocabularies.own.decode(self.tokens[self._first :])[self._known :]
        self._translate(text.rstrip(REPLACEMENT))
        if len(self._guesses) > self._draft.room or len(self._steps) >= self._most_steps:
            return False
        if not self._guesses or self._draft.wants_more(self._confidence):
            return True
        is_unfinished = text.endswith(REPLACEMENT) or self._may_grow(self._guesses[-1])
        return is_unfinished and math.prod(self._confidence) >= _WORTH_FINISHING

    def _draw(self, logits: mx.array) -> tuple[int | None, float]:
        drawn, chance = self._draft.guess(logits, self._vocabularies.ids, self._guesses)
        return self._vocabularies.own_token.get(drawn), chance

    def _draw_first(self, logits: mx.array, boundary: TokenBoundary) -> tuple[int | None, float]:
        """The text may end inside one of the draft model's tokens, so its last token is chosen again."""
        rows, stands = np.array(logits.astype(mx.float32)), 1.0
        if len(rows) > 1:
            choices = np.append(self.tokens[-1], boundary.longer)
            weights = np.nan_to_num(np.exp(rows[0, choices] - rows[0, choices].max()), nan=1.0)
            best, chances = weights.argmax(), weights / weights.sum()
            if best:
                self._first -= 1
                self._known = len(self._vocabularies.own.text_of(self.tokens.pop()))
                return int(choices[best]), float(chances[best])
            stands = float(chances[0])
        rows[-1, boundary.ruled_out] = -np.inf
        token, chance = self._draw(mx.array(rows[-1:]))
        return token, stands * chance

    def _translate(self, text: str) -> None:
        """A guess is as likely as all the steps that begin in it."""
        target = self._vocabularies.target
        self._text, self._guesses = text, target.encode(text)
        self._confidence = [1.0] * len(self._guesses)
        ends = list(accumulate(len(target.text_of(guess).strip(REPLACEMENT)) or 1 for guess in self._guesses))
        for start, chance in self._steps:
            if (index := bisect_right(ends, start)) < len(ends):
                self._confidence[index] *= chance

    def _may_grow(self, guess: int) -> bool:
        """Tokenizers agree on most words, and differ in how they group digits, punctuation and white space."""
        text = self._vocabularies.target.text_of(guess)
        return not text[-1:].isalpha() and self._vocabularies.target.has_endings(text)
