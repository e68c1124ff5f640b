"""Drafting a token at a time, as EAGLE-3 and MTP heads do.

Row t pairs the target's hidden state at position t with token t + 1, and predicts token t + 2.
"""

import itertools
from collections.abc import Sequence

import mlx.core as mx

from edgespec.drafters.protocol import Context, DraftWriter
from edgespec.drafters.trained.drafter import TrainedDrafter
from edgespec.drafters.trained.state import CachedState, Past


class StepDrafter(TrainedDrafter):
    """One head that reads its own output again, or a chain of heads that each read the one before."""

    lookahead = 1
    chained = False
    ahead = 0  # row t has the position of token t + ahead, which matters only where pictures leave gaps

    def project(self, features: mx.array) -> mx.array:
        """The first step's hidden states."""
        return features

    def step(self, index: int, hidden: mx.array, embedded: mx.array, pasts: Sequence[Past]) -> mx.array:
        """Append rows to `pasts` and return the next step's hidden states. `index` counts the tokens drafted."""
        raise NotImplementedError

    def logits(self, hidden: mx.array) -> mx.array:
        return self.head(hidden)

    def propose(self, state: CachedState, features: mx.array, context: Context, draft: DraftWriter) -> None:
        embedded = self._embedded(context, state.position + 1)
        write = self._draft_chained if self.chained else self._draft_recurrently
        try:
            with self.positions_of(context.prompt, self.ahead):
                write(self.project(features.astype(self.dtype)), embedded, state.pasts, draft)
        finally:
            state.rewind(len(context.tokens))  # even an accepted row is made again, from the target's own state

    def _embedded(self, context: Context, start: int) -> mx.array:
        """The tokens from index `start` on, with a picture's embeddings in place of its placeholders'."""
        embedded = self.embed(mx.array(list(context.tokens[start:]), mx.int32))
        for rows, span in context.prompt.embedded:
            if rows.stop > start and embedded.shape[1] == self.target.hidden_size:
                first = max(rows.start, start)
                embedded[first - start : rows.stop - start] = span.embed()[first - rows.start :]
        return embedded

    def _draft_recurrently(
        self, hidden: mx.array, embedded: mx.array, pasts: Sequence[Past], draft: DraftWriter
    ) -> None:
        if len(hidden) > 1:  # the result is dropped, so MLX computes little more than these rows' keys and values
            self.step(0, hidden[:-1], embedded[:-1], pasts)
        hidden, embedded = hidden[-1:], embedded[-1:]
        for index in itertools.count():
            hidden = self.step(index, hidden, embedded, pasts)
            token = draft.draw(self.logits(hidden), self.ids)
            if not draft.room:
                return
            embedded = self.embed(token)

    def _draft_chained(self, hidden: mx.array, embedded: mx.array, pasts: Sequence[Past], draft: DraftWriter) -> None:
        """Each head reads all the rows, with the tokens moved up by one. It must do so even if it drafts nothing."""
        for index in range(len(pasts)):
            hidden = self.step(index, hidden, embedded, pasts)
            last = self.embed(draft.draw(self.logits(hidden[-1:]))) if draft.room else embedded[-1:]
            embedded = mx.concatenate([embedded[1:], last])
        mx.async_eval(hidden)  # or the graph of a head that never drafts would grow from round to round
