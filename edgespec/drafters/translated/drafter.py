"""The drafter, and what it keeps for a sequence."""

import copy
from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from edgespec.drafters.hints import takes_hints
from edgespec.drafters.model import ModelDrafter
from edgespec.drafters.protocol import NO_PROMPT, Context, DraftState, DraftWriter
from edgespec.drafters.reader import MOST_BEHIND, MOST_WITH_HEAD, Reader
from edgespec.drafters.translated.attempt import STEPS_PER_TOKEN, Attempt
from edgespec.drafters.translated.templates import Templates
from edgespec.drafters.translated.transcript import Transcript
from edgespec.drafters.translated.vocabulary import Bridge
from edgespec.models.model import Model
from edgespec.models.prompt import shared_length
from edgespec.models.protocols import Arrays, Rows


class TranslatedDrafter(ModelDrafter):
    def __init__(self, model: Model, target: Model) -> None:
        super().__init__(model, target)
        self.identity += " translated"
        self._bridge = Bridge(model, target)
        self._templates = Templates(model.tokenizer, target.tokenizer, self._bridge.target)

    def begin(self) -> "TranslatedState":
        return TranslatedState(Reader(self.model), self._bridge, self._templates)


class TranslatedState(DraftState):
    """The cache is matched to the sequence by the draft model's own tokens, however the target's have changed."""

    def __init__(self, reader: Reader, bridge: Bridge, templates: Templates) -> None:
        self._reader, self._bridge, self._templates = reader, bridge, templates
        self._transcript: Transcript | None = None
        self._held: list[int] = []  # own tokens, of which the cache holds those up to the reader's end
        self._seen = 0  # how many of the target's tokens those stand for

    def backlog(self, context: Context) -> int:
        """In the target's tokens, which are about as many."""
        pictures = sum(len(rows) for rows, _ in context.prompt.embedded if rows.start >= self._seen)
        return min(max(1, len(context.tokens) - self._seen - pictures), MOST_BEHIND)

    def bytes_for(self, tokens: int) -> int:
        """Until a prompt is put in the draft model's template, nothing tells how many own tokens it takes."""
        unread = STEPS_PER_TOKEN * (tokens - self._seen) if self._transcript else 2 * MOST_BEHIND
        return self._reader.bytes_for(len(self._held) + unread)

    def propose(self, context: Context, draft: DraftWriter) -> None:
        self.propose_together([self], [context], [draft])

    @staticmethod
    def propose_together(
        states: Sequence["TranslatedState"], contexts: Sequence[Context], drafts: Sequence[DraftWriter]
    ) -> None:
        """Each pass of the draft model serves all the sequences that still want a token."""
        attempts: dict[TranslatedState, Attempt] = {}
        for state, context, draft in zip(states, contexts, drafts, strict=True):
            if transcript := state._follow(context):
                peers = [other for other, theirs in zip(states, contexts, strict=True) if theirs.scope == context.scope]
                state._catch_up(transcript, [other for other in peers if other in attempts])
                attempts[state] = Attempt(state._bridge, transcript, context.tokens[-1], draft)
        going = list(attempts.items())
        while going:
            if takes_hints(states[0]._reader.model, len(going)):
                going[0][1].add_hint()
            batch = [state._rows(attempt) for state, attempt in going]
            logits = states[0]._reader.model.runner.run(batch).logits
            assert logits is not None
            for state, _ in going:
                if state._reader.model.trimmable:
                    state._reader.settle()
            ends = tuple(accumulate(rows.scored for rows in batch))
            shares = logits.split(ends[:-1]) if len(batch) > 1 else [logits]
            going = [(state, attempt) for (state, attempt), own in zip(going, shares, strict=True) if attempt.take(own)]
        for attempt in attempts.values():
            attempt.finish()

    def accept(self, count: int) -> None:
        """The next proposal finds out which rows stand, from the text that came."""
        self._reader.keep(len(self._held))

    def rewind(self, length: int) -> None:
        self._transcript, self._seen = None, min(self._seen, length)
        self._reader.keep(len(self._held))

    def fork(self) -> "TranslatedState":
        fork = copy.copy(self)
        fork._reader, fork._held, fork._transcript = self._reader.fork(), self._held.copy(), None
        return fork

    def export(self) -> Arrays:
        arrays = self._reader.export()
        return {**arrays, "tokens": mx.array(self._held), "seen": mx.array([self._seen])} if arrays else {}

    def load(self, arrays: Arrays) -> None:
        self._reader.load({name: array for name, array in arrays.items() if name not in ("tokens", "seen")})
        self._held, (self._seen,) = arrays["tokens"].tolist(), map(int, arrays["seen"])  # type: ignore[assignment]
        if not isinstance(self._held, list) or len(self._held) < self._reader.end:
            raise ValueError("the cache is longer than its tokens")

    def _follow(self, context: Context) -> Transcript | None:
        """The sequence in own tokens, or None if there is nothing to go on from."""
        if self._transcript is None or self._transcript.prompt is not context.prompt:
            self._transcript = Transcript(self._bridge, self._templates, context)
        return self._transcript if self._transcript.follow(context) and self._transcript.tokens else None

    def _catch_up(self, transcript: Transcript, others: Sequence["TranslatedState"]) -> None:
        reader, tokens = self._reader, transcript.tokens
        reader.keep(shared_length(self._held, tokens))
        self._held, self._seen = tokens.copy(), transcript.followed
        if reader.lags(len(tokens)):
            for other in others:
                reader.borrow(other._reader, shared_length(tokens, other._held))
        if reader.model.trimmable:
            reader.catch_up(tokens[:-1], NO_PROMPT, leave=MOST_WITH_HEAD - 1)
        else:  # such a cache cannot go back, so it settles no token that may change
            reader.catch_up(tokens[: transcript.firm], NO_PROMPT, leave=1)

    def _rows(self, attempt: Attempt) -> Rows:
        reader, tokens = self._reader, attempt.tokens + attempt.hint
        last = len(tokens) - attempt.scored  # the first row to be scored, which may have been read, or chosen again
        if reader.end > last:
            reader.keep(last)
        self._held[last:] = tokens[last:]
        return reader.rows(mx.array(tokens[reader.end :]), NO_PROMPT, attempt.scored)
