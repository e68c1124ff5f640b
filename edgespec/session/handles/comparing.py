"""Setting a reply beside the same request decoded with no drafter."""

import math
from collections import deque
from dataclasses import replace
from threading import Event

import mlx.core as mx

from edgespec.mlx_kernels import sample
from edgespec.models.model import Model
from edgespec.models.prompt import shared_length
from edgespec.session.handles.handle import SequenceHandle
from edgespec.session.request import Request
from edgespec.session.results import Comparison, Reply
from edgespec.session.round.verifying import Scores

_WIDEST_GAP = 1024.0  # logits
_HALVINGS = 26


def compare(sequence: SequenceHandle, request: Request, drafted: Reply, cancel: Event | None = None) -> Comparison:
    """`sequence` is used up. If the plain run is cancelled, only the tokens that it reached are compared."""
    sequence.begin(replace(request, settings=request.settings.replace(draft_tokens=0)))
    deque(sequence.stream(cancel), maxlen=0)
    plain = sequence.state.reply
    same = shared_length(drafted.tokens, plain.tokens)
    if same == min(len(drafted.tokens), len(plain.tokens)):
        return Comparison(drafted=drafted, plain=plain)
    sequence.require_idle("compare").cut(same)
    gap = _gap(sequence.state.model, sequence.propose([]).scores, plain.tokens[same], drafted.tokens[same])
    return Comparison(drafted=drafted, plain=plain, first_difference=same, logit_gap=gap)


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
