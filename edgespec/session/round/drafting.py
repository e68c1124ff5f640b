"""A drafter writes a draft for each of some sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from edgespec.drafters.protocol import BatchDrafter
from edgespec.mlx_kernels import sample
from edgespec.session.pacing.plan import Plan
from edgespec.session.results import TARGET
from edgespec.session.state import SequenceState

NO_TOKENS = mx.array([], mx.int32)


@dataclass(frozen=True, eq=False)
class Draft:
    """The guessed tokens of one sequence. Plain decoding is a round whose drafts are empty."""

    source: str = TARGET  # the drafter's name
    tokens: mx.array = NO_TOKENS  # those that go to the target; they may be unevaluated
    drawn: int = 0  # how many were written, before any cut
    known: tuple[int, ...] = ()  # all of those, and their confidence, if the host has them
    confidence: tuple[float, ...] = ()
    has_confidence_head: bool = False
    backlog: int = 0  # the rows that the drafter had to read first

    def __len__(self) -> int:
        return self.tokens.size

    def cut(self, length: int) -> "Draft":
        return self if length >= len(self) else replace(self, tokens=self.tokens[:length])


EMPTY = Draft()


@dataclass(frozen=True)
class DraftRequest:
    """A sequence's call for a draft of up to `most` tokens. With a plan, the draft ends where it stops paying."""

    state: SequenceState
    most: int
    plan: Plan | None = None
    is_probe: bool = False  # then a token is verified even if its row seems too costly, so that the row is timed again


def write_drafts(name: str, requests: Sequence[DraftRequest]) -> list[Draft]:
    """Have one drafter propose for all the requests. `accept` must later be called for each draft."""
    drafter = requests[0].state.caches.drafters[name]
    states = [request.state.caches.drafts[name] for request in requests]
    contexts = [request.state.context(name) for request in requests]
    backlogs = [state.backlog(context) for state, context in zip(states, contexts, strict=True)]
    writers = [SamplingWriter(request) for request in requests]
    if len(requests) > 1 and isinstance(drafter, BatchDrafter):
        drafter.propose_all(states, contexts, writers)
    else:
        for state, context, writer in zip(states, contexts, writers, strict=True):
            state.propose(context, writer)
    return [writer.finish(name, backlog) for writer, backlog in zip(writers, backlogs, strict=True)]


def given_draft(source: str, state: SequenceState, tokens: Sequence[int], most: int) -> Draft:
    """A draft of tokens that came from no drafter, up to the first banned one."""
    writer = SamplingWriter(DraftRequest(state, most))
    writer.copy(tokens, [1.0] * len(tokens))
    return writer.draft(source, 0)


def accept(state: SequenceState, draft: Draft, count: int) -> None:
    """Tell a draft's drafter how many of its tokens stand."""
    if draft.source in state.caches.drafts:
        state.caches.drafts[draft.source].accept(count)


class SamplingWriter:
    """The `DraftWriter` that draws as the target will: with the sequence's processors, filters and keyed noise."""

    def __init__(self, request: DraftRequest) -> None:
        self._state, self._plan, self._is_probe = request.state, request.plan, request.is_probe
        self.room = request.most
        self._tokens = NO_TOKENS
        self._on_device: list[mx.array] = []  # the confidence of the tokens that the host does not have yet
        self._known: list[int] = []
        self._confidence: list[float] = []
        self._has_confidence_head = False

    @property
    def length(self) -> int:
        return self._tokens.size

    def draw(self, logits: mx.array, ids: mx.array | None = None, confidence: mx.array | None = None) -> mx.array:
        sampler, model, count = self._state.sampler, self._state.model, logits.shape[0]
        if sampler.active and count > 1:  # each row must see the tokens before it
            rows = [(logits[i : i + 1], None if confidence is None else confidence[i : i + 1]) for i in range(count)]
            return mx.concatenate([self.draw(row, ids, own) for row, own in rows])
        samples = sample(
            sampler.adjust(logits, self._tokens, self.length, ids),
            sampler.rows(self.length, count),
            vocabulary=model.vocabulary,
            ids=ids,
            top_p=sampler.top_p(self._tokens, self.length, count),
            confidence=model.backend.cheap_sync or self._state.settings.min_confidence > 0,
            backend=model.backend.name,
        )
        tokens = mx.maximum(samples.tokens, 0)  # a row that failed is only a poor guess
        self._append(tokens)
        self._has_confidence_head = confidence is not None
        self._on_device.append(samples.confidence if confidence is None else confidence.astype(mx.float32))
        if model.backend.cheap_sync:  # so the draft can stop where the drafter begins to doubt
            self._sync()
            if self._known[-1] in model.tokenizer.end_tokens or not self._pays_to_go_on(self._confidence):
                self.room = 0
        else:
            mx.async_eval(tokens)
        return tokens

    def copy(self, tokens: Sequence[int], confidence: Sequence[float]) -> None:
        allowed = self._state.sampler.allowed([*self._known, *tokens[: self.room]]) - len(self._known)
        self._known += tokens[:allowed]
        self._confidence += confidence[:allowed]
        self._append(mx.array(list(tokens[:allowed]), mx.int32))

    def guess(self, logits: mx.array, ids: mx.array | None, after: Sequence[int]) -> tuple[int, float]:
        sampler, model, length = self._state.sampler, self._state.model, len(self._known) + len(after)
        top_p = None
        if sampler.active:
            before = mx.array([*self._known, *after], mx.int32)
            logits = sampler.adjust(logits, before, length, None if ids is None else np.asarray(ids))
            top_p = sampler.top_p(before, length, 1)
        vocabulary = model.vocabulary if ids is None else None
        rows = sampler.rows(length, 1)
        samples = sample(logits, rows, vocabulary=vocabulary, ids=ids, top_p=top_p, backend=model.backend.name)
        mx.eval(samples.tokens, samples.confidence)
        return int(samples.tokens), float(samples.confidence)

    def wants_more(self, confidence: Sequence[float]) -> bool:
        return len(confidence) < self.room and self._pays_to_go_on([*self._confidence, *confidence])

    def finish(self, source: str, backlog: int) -> Draft:
        """The draft, cut as the settings and the plan say."""
        settings, plan = self._state.settings, self._plan
        if settings.min_confidence > 0 or (self._has_confidence_head and plan and plan.worth_a_sync):
            self._sync()
        length = next((i for i, value in enumerate(self._confidence) if value < settings.min_confidence), self.length)
        if plan and self._confidence and length:
            length = max(plan.worth_verifying(self._confidence[:length]), 1 if self._is_probe else 0)
        return self.draft(source, backlog).cut(length if length >= settings.min_draft_tokens else 0)

    def draft(self, source: str, backlog: int) -> Draft:
        known, confidence = tuple(self._known), tuple(self._confidence)
        return Draft(source, self._tokens, self.length, known, confidence, self._has_confidence_head, backlog)

    def _append(self, tokens: mx.array) -> None:
        self._tokens = mx.concatenate([self._tokens, tokens]) if self.length else tokens
        self.room = max(0, self.room - tokens.size)

    def _sync(self) -> None:
        if self._on_device:
            # Ids are below 2**24, so float32 holds them and one sync brings both.
            fresh = self._tokens[len(self._known) :].astype(mx.float32)
            values: list[float] = mx.nan_to_num(mx.concatenate([fresh, *self._on_device])).tolist()  # type: ignore[assignment]
            self._known += map(int, values[: fresh.size])
            self._confidence += values[fresh.size :]
            self._on_device.clear()

    def _pays_to_go_on(self, confidence: Sequence[float]) -> bool:
        is_doubtful = min(confidence, default=1.0) < self._state.settings.min_confidence
        return not is_doubtful and (self._plan is None or self._plan.continues(confidence))
