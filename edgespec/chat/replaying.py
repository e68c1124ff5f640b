"""Decoding a chat's reply again with no drafter, and finding where and why the two part."""

import math
from collections import deque
from dataclasses import replace
from threading import Event

import mlx.core as mx

from edgespec.chat.messages import Conversation, Message
from edgespec.chat.prompt_requests import next_request
from edgespec.chat.streams import fingerprint
from edgespec.errors import UsageError
from edgespec.mlx_kernels import sample
from edgespec.models.model import Model
from edgespec.models.prompt import shared_length
from edgespec.session.engine import Engine
from edgespec.session.handles.handle import SequenceHandle
from edgespec.session.results import Comparison, Reply
from edgespec.session.round.verifying import Scores

_WIDEST_GAP = 1024.0  # logits
_HALVINGS = 26


def replay(
    engine: Engine,
    before: Conversation,
    message: Message,
    live: SequenceHandle | None,
    scope: str,
    cancel: Event | None,
) -> Comparison:
    """`message` is the reply to `before`. `live` is the chat's sequence, whose caches are copied and not changed.

    If the plain run is cancelled, only the tokens that it reached are compared.
    """
    if not (message.tokens and message.settings and message.stats and message.finish_reason):
        raise UsageError("Only a reply that edgespec generated can be compared.")
    settings = message.settings.replace(max_tokens=len(message.tokens), draft_tokens=0)
    begun = Message("assistant", "")
    request, _ = next_request(engine.model, before, settings, message.tool_choice, begun, message.excerpts)
    if fingerprint(engine.model, request) != message.fingerprint:
        raise UsageError(
            "This reply cannot be replayed, since the model, its settings or the text that it sees have changed. "
            "Regenerate it first."
        )
    drafted = Reply(
        text=message.content,
        thinking=message.thinking,
        tool_calls=list(message.tool_calls),
        tokens=list(message.tokens),
        finish_reason=message.finish_reason,
        seed=settings.seed or 0,
        stats=message.stats,
        schema=settings.schema,
    )
    request = replace(request, scope=scope)
    sequence = live.fork() if live else SequenceHandle.start(engine, request)
    try:
        sequence.begin(request)
        deque(sequence.stream(cancel), maxlen=0)
        plain = sequence.state.reply
        same = shared_length(drafted.tokens, plain.tokens)
        if same == min(len(drafted.tokens), len(plain.tokens)):
            return Comparison(drafted=drafted, plain=plain)
        sequence.require_idle("compare").cut(same)
        gap = _gap(engine.model, sequence.propose([]).scores, plain.tokens[same], drafted.tokens[same])
        return Comparison(drafted=drafted, plain=plain, first_difference=same, logit_gap=gap)
    finally:
        sequence.close(keep=False)


def _gap(model: Model, scores: Scores, chosen: int, other: int) -> float:
    """How far two logits must move towards each other for `other` to be drawn in place of `chosen`.

    The sampler itself is asked, since the noise counts, and so does a token that crosses the edge of a filter.
    """
    columns = mx.arange(scores.adjusted.shape[1])
    towards = (columns == other) * 0.5 - (columns == chosen) * 0.5

    def draws_other(gap: float) -> bool:
        logits = scores.adjusted.astype(mx.float32) + gap * towards
        drawn = sample(
            logits, scores.settings, vocabulary=model.vocabulary, top_p=scores.top_p, backend=model.backend.name
        )
        return drawn.tokens.item() == other

    low, high = 0.0, _WIDEST_GAP
    if not draws_other(high):
        return math.inf
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if draws_other(middle) else (middle, high)
    return high
