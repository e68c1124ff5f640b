"""The drafter, and what it keeps for a sequence."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from edgespec.drafters.cache import MOST_BACKLOG, MOST_WITH_HEAD, DraftCache
from edgespec.drafters.model import ModelDrafter
from edgespec.drafters.protocol import NO_PROMPT, Context, DraftState, DraftWriter
from edgespec.drafters.stepping import Stepper, draw_drafts
from edgespec.drafters.translated.draft import STEPS_PER_TOKEN, TranslatedDraft
from edgespec.drafters.translated.templates import Templates
from edgespec.drafters.translated.transcript import Transcript
from edgespec.drafters.translated.vocabulary import VocabularyMap
from edgespec.models.model import Model
from edgespec.models.prompt import shared_length
from edgespec.models.protocols import Arrays


class TranslatedDrafter(ModelDrafter):
    def __init__(self, model: Model, target: Model) -> None:
        super().__init__(model, target)
        self.identity += " translated"
        self._vocabularies = VocabularyMap(model, target)
        self._templates = Templates(model.tokenizer, target.tokenizer, self._vocabularies.target)

    def begin(self) -> "TranslatedState":
        return TranslatedState(DraftCache(self.model), self._vocabularies, self._templates)


class TranslatedState(DraftState):
    """The cache is matched to the sequence by the draft model's own tokens, however the target's have changed."""

    def __init__(self, cache: DraftCache, vocabularies: VocabularyMap, templates: Templates) -> None:
        self._cache, self._vocabularies, self._templates = cache, vocabularies, templates
        self._transcript: Transcript | None = None
        self._tokens: list[int] = []  # own tokens, of which the cache holds those up to the cache's end
        self._seen = 0  # how many of the target's tokens those stand for
        self._may_hold_unsent = False  # `rewind` cannot tell which own tokens to drop; only the next proposal can

    def backlog(self, context: Context) -> int:
        """In the target's tokens, which are about as many."""
        pictures = sum(len(rows) for rows, _ in context.prompt.embedded if rows.start >= self._seen)
        return self._cache.backlog(max(1, len(context.tokens) - self._seen - pictures), NO_PROMPT)

    def read_ahead(self, context: Context, end: int, most: int) -> bool:
        """It leaves out twice as many own tokens as the target has after `end`, which may yet change."""
        if not (transcript := self._follow(context)):
            return False
        tokens = transcript.tokens[: max(0, transcript.stable - 2 * (len(context.tokens) - end))]
        self._cache.keep(shared_length(self._tokens, transcript.tokens))
        self._tokens, self._may_hold_unsent = transcript.tokens.copy(), True
        has_read = self._cache.read_ahead(tokens, NO_PROMPT, most)
        self._seen = max(0, transcript.followed - (len(self._tokens) - self._cache.end))
        return has_read

    def bytes_for(self, tokens: int) -> int:
        """Until a prompt is put in the draft model's template, nothing tells how many own tokens it takes."""
        unread = STEPS_PER_TOKEN * (tokens - self._seen) if self._transcript else 2 * MOST_BACKLOG
        return self._cache.bytes_for(len(self._tokens) + unread)

    def propose(self, context: Context, draft: DraftWriter) -> None:
        self.propose_together([self], [context], [draft])

    @staticmethod
    def propose_together(
        states: Sequence["TranslatedState"], contexts: Sequence[Context], drafts: Sequence[DraftWriter]
    ) -> None:
        steppers: dict[TranslatedState, Stepper] = {}
        for state, context, draft in zip(states, contexts, drafts, strict=True):
            if transcript := state._follow(context):
                peers = [other for other, theirs in zip(states, contexts, strict=True) if theirs.scope == context.scope]
                state._catch_up(transcript, [other for other in peers if other in steppers])
                translation = TranslatedDraft(state._vocabularies, transcript, context.tokens[-1], draft)
                steppers[state] = Stepper(state._cache, translation, NO_PROMPT, settled=False)
        draw_drafts(list(steppers.values()))
        for state, stepper in steppers.items():
            state._tokens = stepper.draft.tokens
            if state._cache.model.trimmable:
                state._cache.commit()

    def accept(self, count: int) -> None:
        """The next proposal finds out which rows stand, from the text that came."""
        self._cache.keep(len(self._tokens))

    def rewind(self, length: int) -> None:
        self._transcript, self._seen = None, min(self._seen, length)
        self._cache.keep(len(self._tokens))

    def fork(self) -> "TranslatedState":
        fork = copy.copy(self)
        fork._cache, fork._tokens, fork._transcript = self._cache.fork(), self._tokens.copy(), None
        return fork

    def export(self) -> Arrays:
        arrays = {} if self._may_hold_unsent else self._cache.export()
        return {**arrays, "tokens": mx.array(self._tokens), "seen": mx.array([self._seen])} if arrays else {}

    def load(self, arrays: Arrays) -> None:
        self._cache.load({name: array for name, array in arrays.items() if name not in ("tokens", "seen")})
        self._tokens, (self._seen,) = arrays["tokens"].tolist(), map(int, arrays["seen"])  # type: ignore[assignment]
        if not isinstance(self._tokens, list) or len(self._tokens) < self._cache.end:
            raise ValueError("the cache is longer than its tokens")

    def _follow(self, context: Context) -> Transcript | None:
        """The sequence in own tokens, or None if there is nothing to go on from."""
        if self._transcript is None or self._transcript.prompt is not context.prompt:
            self._transcript = Transcript(self._vocabularies, self._templates, context)
        return self._transcript if self._transcript.follow(context) and self._transcript.tokens else None

    def _catch_up(self, transcript: Transcript, others: Sequence["TranslatedState"]) -> None:
        cache, tokens = self._cache, transcript.tokens
        cache.keep(shared_length(self._tokens, tokens))
        self._tokens, self._seen, self._may_hold_unsent = tokens.copy(), transcript.followed, False
        if cache.lags(len(tokens)):
            for other in others:
                cache.borrow(other._cache, shared_length(tokens, other._tokens))
        if cache.model.trimmable:
            cache.catch_up(tokens[:-1], NO_PROMPT, leave=MOST_WITH_HEAD - 1)
        else:  # such a cache cannot go back, so it commits no token that may change
            cache.catch_up(tokens[: transcript.stable], NO_PROMPT, leave=1)
