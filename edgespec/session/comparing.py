"""Setting a reply beside the same request decoded with no drafter."""

from dataclasses import replace
from threading import Event

from edgespec.session.draft import Draft
from edgespec.session.reply import Request
from edgespec.session.results import Comparison, Reply
from edgespec.session.sequence import Sequence
from edgespec.session.state import shared_length
from edgespec.session.trial import Trial


def compare(sequence: Sequence, request: Request, drafted: Reply, cancel: Event | None = None) -> Comparison:
    """`sequence` is used up. If the plain run is cancelled, only the tokens that it reached are compared."""
    request = replace(request, settings=request.settings.replace(draft_tokens=0))
    sequence._begin(request)
    plain = sequence.run(cancel=cancel)
    same = shared_length(drafted.tokens, plain.tokens)
    if same == min(len(drafted.tokens), len(plain.tokens)):
        return Comparison(drafted=drafted, plain=plain)
    sequence._cut(same)
    state = sequence._state
    while state.unread:
        state.read()
    trial = Trial([Draft(state)])
    trial.launch()
    logits = trial.logits(0)[0]
    other = drafted.tokens[same]
    gap = float(logits[plain.tokens[same]]) - float(logits[other]) if other < logits.size else None
    trial.undo()
    return Comparison(drafted=drafted, plain=plain, first_difference=same, logit_gap=gap)
