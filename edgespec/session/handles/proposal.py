"""A round taken by hand, one step at a time."""

from collections.abc import Sequence

from edgespec import limits
from edgespec.errors import InputError, UsageError
from edgespec.mlx_kernels import Verdict, check_token
from edgespec.session.decoder import Decoder, PendingRound
from edgespec.session.request import check_ids
from edgespec.session.results import Chunk
from edgespec.session.round.drafting import given_draft
from edgespec.session.round.verifying import undo
from edgespec.session.state import SequenceState

BY_HAND = "caller"  # the source of tokens that the caller proposed


class Proposal:
    def __init__(self, decoder: Decoder, state: SequenceState, tokens: Sequence[int] | None) -> None:
        self._decoder, self._state = decoder, state
        self._judged: tuple[PendingRound, Verdict] | None = None
        if tokens is None:
            self._draft = decoder.draft_for(state)
        else:
            check_ids(tuple(tokens), state.model)
            if len(tokens) > limits.DRAFT_TOKENS:
                raise InputError(f"A draft has at most {limits.DRAFT_TOKENS} tokens, not {len(tokens)}.")
            self._draft = given_draft(BY_HAND, state, tokens, state.writer.budget - 1)
        self.tokens: list[int] = self._draft.tokens.tolist()  # type: ignore[assignment]

    def verify(self) -> int:
        return self._judge()[1].accepted

    def accept(self, count: int | None) -> list[Chunk]:
        if count is not None and not 0 <= count <= len(self.tokens):
            raise UsageError(f"{count} tokens cannot be accepted: {len(self.tokens)} were proposed.")
        flight, verdict = self._judge()
        if count is not None and count > verdict.accepted:
            raise UsageError(f"{count} tokens cannot be accepted: the target agrees with {verdict.accepted}.")
        if count is not None and count < verdict.accepted:
            verdict = Verdict(verdict.tokens[: count + 1], count, ended=False)
        self._judged = None
        result = self._decoder.finish(flight, verdict)[self._state]
        if isinstance(result, Exception):
            raise result
        return result

    def withdraw(self) -> None:
        if self._judged:
            undo(self._judged[0].verify_pass)
        self._state.cut(len(self._state.writer.tokens))

    def _judge(self) -> tuple[PendingRound, Verdict]:
        if self._judged is None:
            self._judged = self._decoder.try_draft(self._state, self._draft)
        check_token(self._judged[1].tokens[0])
        return self._judged
