"""Who drafts for each sequence of a round.

Lookups, which are n-gram drafts and forced tokens, cost nothing and are made at once. At most one draft model runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from edgespec import limits
from edgespec.session.pacing.pacer import FORCED, Pacer
from edgespec.session.pacing.plan import Plan
from edgespec.session.round.drafting import EMPTY, Draft, DraftRequest, accept, given_draft, write_drafts
from edgespec.session.state import SequenceState

_SURE_ENOUGH = 0.6  # with a fixed draft length, a lookup this confident is preferred to the draft model


@dataclass(frozen=True)
class Choice:
    batch: int  # the sequences that decode in the round
    lookups: Mapping[SequenceState, Draft] = field(default_factory=dict)  # those that were chosen
    draft_model: str | None = None
    requests: Sequence[DraftRequest] = ()  # for the draft model, which has not run yet
    offers: Mapping[SequenceState, Sequence[Draft]] = field(default_factory=dict)  # every lookup, chosen or not
    measures_plain: bool = False

    @property
    def plain(self) -> bool:
        return not (self.lookups or self.requests)


def choose(pacer: Pacer, states: Sequence[SequenceState]) -> Choice:
    batch = len(states)
    pacer.costs.context = sum(len(state.tokens) for state in states) // batch
    rooms = {state: room for state in states if (room := _room(state))}
    if not rooms:
        return Choice(batch)
    paced = {state: room for state, room in rooms.items() if state.settings.draft_tokens is None}
    is_first = not any(state.writer.tokens for state in states)  # a plain round also brings the first token sooner
    if len(paced) == len(rooms) and (is_first or pacer.needs_plain_round(batch)):
        return Choice(batch, measures_plain=True)

    offers = {state: _lookups(state, room) for state, room in rooms.items()}
    lookups, speeds = _fastest(pacer, batch, {state: offers[state] for state in paced if offers[state]})
    model, requests = _paced_requests(pacer, batch, paced, speeds)
    for state in (state for state in rooms if state not in paced):
        surest = max(offers[state], key=lambda draft: draft.confidence[0], default=None)
        if (models := _draft_models(state)) and not (surest and surest.confidence[0] >= _SURE_ENOUGH):
            model = model or max(models, key=lambda name: pacer.histories[name].speed)
            requests.append(DraftRequest(state, min(rooms[state], state.caches.drafters[model].longest)))
        elif surest:
            lookups[state] = surest
    for request in requests:
        lookups.pop(request.state, None)
    for state, drafts in offers.items():
        for draft in drafts:
            if draft.source != lookups.get(state, EMPTY).source:
                accept(state, draft, 0)
    return Choice(batch, lookups, model, requests, offers)


def drafts_of(choice: Choice, states: Sequence[SequenceState]) -> list[Draft]:
    """Run the chosen draft model, and return each sequence's draft."""
    drafts = dict(choice.lookups)
    if choice.draft_model:
        written = write_drafts(choice.draft_model, choice.requests)
        drafts |= {request.state: draft for request, draft in zip(choice.requests, written, strict=True)}
    return [drafts.get(state, EMPTY) for state in states]


def _room(state: SequenceState) -> int:
    """The most tokens that a sequence may draft."""
    fixed = state.settings.draft_tokens
    most = min(limits.DRAFT_TOKENS if fixed is None else fixed, state.writer.budget - 1)
    return most if state.caches.drafters and most >= _shortest(state) else 0


def _shortest(state: SequenceState) -> int:
    return max(1, state.settings.min_draft_tokens)


def _draft_models(state: SequenceState) -> list[str]:
    return [name for name, drafter in state.caches.drafters.items() if not drafter.free]


def _lookups(state: SequenceState, room: int) -> list[Draft]:
    """A sequence's lookups that are long enough to try."""
    drafts = [given_draft(FORCED, state, forced, room)] if (forced := state.sampler.forced()) else []
    for name, drafter in state.caches.drafters.items():
        if drafter.free:
            drafts += write_drafts(name, [DraftRequest(state, min(room, drafter.longest))])
    for draft in drafts:
        if len(draft) < _shortest(state):
            accept(state, draft, 0)
    return [draft for draft in drafts if len(draft) >= _shortest(state)]


def _fastest(
    pacer: Pacer, batch: int, offers: Mapping[SequenceState, Sequence[Draft]]
) -> tuple[dict[SequenceState, Draft], dict[SequenceState, float]]:
    """Each sequence's best lookup, cut to the length that pays most, and its expected speed."""
    lookups, speeds, has_probe = {}, dict.fromkeys(offers, 1.0), False
    for state, drafts in offers.items():
        for draft in drafts:
            plan = pacer.plan(draft.source, batch, drafting=len(offers), most=len(draft), least=_shortest(state))
            expected = plan.speeds(draft.confidence)
            length = int(expected.argmax())
            if length >= _shortest(state) and expected[length] > speeds[state]:
                lookups[state], speeds[state] = draft.cut(length), expected[length]
            elif not (plan.can_pay or has_probe):  # the allowance covers one probe in a round
                probe = pacer.probe_length(plan, draft.confidence, batch)
                if has_probe := probe >= _shortest(state):
                    lookups.setdefault(state, draft.cut(probe))
    if len(lookups) < len(offers):  # fewer share the cost of any padding than was assumed
        return _fastest(pacer, batch, {state: offers[state] for state in lookups})
    return lookups, speeds


def _paced_requests(
    pacer: Pacer, batch: int, rooms: Mapping[SequenceState, int], speeds: Mapping[SequenceState, float]
) -> tuple[str | None, list[DraftRequest]]:
    """The draft model that the pacer picks, for the sequences on which it should beat their lookups."""
    states = list(rooms)
    if not states or not (models := _draft_models(states[0])):
        return None, []
    plans, backlogs = {}, {}
    for name in models:
        most = min(max(rooms.values()), states[0].caches.drafters[name].longest)
        plans[name] = pacer.plan(name, batch, drafting=len(states), most=most, least=max(map(_shortest, states)))
        backlogs[name] = fmean(state.caches.drafts[name].backlog(state.context(name)) for state in states)
    slowest = min(speeds.get(state, 1.0) for state in states)
    generated = fmean(len(state.writer.tokens) for state in states)
    model, is_probe = pacer.pick(plans, backlogs, batch, to_beat=slowest, generated=generated)
    if model is None:
        return None, []
    plan = plans[model]
    served = [state for state in states if is_probe or speeds.get(state, 1.0) <= plan.history.speed]
    return model, [DraftRequest(state, min(rooms[state], _length(state, plan)), plan, is_probe) for state in served]


def _length(state: SequenceState, plan: Plan) -> int:
    """A draft whose confidence will not reach the host must have its length fixed before it is drawn."""
    is_synced = state.model.backend.cheap_sync or (plan.history.has_confidence_head and plan.worth_a_sync)
    return plan.longest if is_synced else min(plan.longest, max(plan.best_length(), _shortest(state)))
