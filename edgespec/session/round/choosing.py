"""Step 0: who drafts for each sequence. Free drafters are asked at once; a round has at most one network."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from edgespec import limits
from edgespec.session.pacing.pacer import FORCED, Batch, DraftOutlook, Pacer
from edgespec.session.pacing.plan import Plan
from edgespec.session.round.drafting import EMPTY, Draft, DraftRequest, accept, given_draft, write_drafts
from edgespec.session.state import SequenceState

_SURE_ENOUGH = 0.6  # with a fixed length, a free draft this confident is preferred to a network's
_LEAST_HORIZON = 128  # tokens that a reply is expected to go on for, or twice its length so far if that is more


@dataclass(frozen=True)
class Choice:
    batch: Batch
    copies: dict[SequenceState, Draft] = field(default_factory=dict)  # the free drafts that were chosen
    network: str | None = None
    orders: Sequence[DraftRequest] = ()  # the network's, not yet written
    offers: Sequence[tuple[SequenceState, Draft]] = ()  # every free draft, since those not chosen can be judged too
    measures_plain: bool = False

    @property
    def plain(self) -> bool:
        return not (self.copies or self.orders)


def choose(pacer: Pacer, states: Sequence[SequenceState]) -> Choice:
    batch = batch_of(states)
    rooms = {state: room for state in states if (room := _room(state))}
    if not rooms:
        return Choice(batch)
    paced = {state: room for state, room in rooms.items() if state.settings.draft_tokens is None}
    # At the start of a reply, a plain round also brings the first token sooner.
    if len(paced) == len(rooms) and (
        pacer.needs_plain_round(batch) or not any(state.writer.tokens for state in states)
    ):
        return Choice(batch, measures_plain=True)

    offers = _free_drafts(rooms)
    copies, speeds = _fastest(pacer, batch, [offer for offer in offers if offer[0] in paced])
    copies |= _surest([offer for offer in offers if offer[0] not in paced])
    network, orders = _paced_orders(pacer, batch, paced, speeds)
    unsure = [state for state in rooms if state not in paced and not _is_sure(copies.get(state))]
    if unsure and (networks := _networks(unsure[0])):
        network = network or max(networks, key=lambda name: pacer.histories[name].speed)
        orders += [DraftRequest(state, min(rooms[state], state.caches.drafters[network].longest)) for state in unsure]
    for order in orders:
        copies.pop(order.state, None)
    for state, offer in offers:
        if state not in copies or copies[state].source != offer.source:
            accept(state, offer, 0)
    return Choice(batch, copies, network, orders, offers)


def drafts_of(choice: Choice, states: Sequence[SequenceState]) -> list[Draft]:
    """Run the chosen network, and return each sequence's draft."""
    drafts = dict(choice.copies)
    if choice.network:
        written = write_drafts(choice.network, choice.orders)
        drafts |= {order.state: draft for order, draft in zip(choice.orders, written, strict=True)}
    return [drafts.get(state, EMPTY) for state in states]


def batch_of(states: Sequence[SequenceState]) -> Batch:
    return Batch(len(states), sum(len(state.tokens) for state in states) // max(1, len(states)))


def _room(state: SequenceState) -> int:
    """The most tokens that a sequence may draft."""
    fixed = state.settings.draft_tokens
    most = min(limits.DRAFT_TOKENS if fixed is None else fixed, state.writer.budget - 1)
    return most if state.caches.drafters and most >= _shortest(state) else 0


def _shortest(state: SequenceState) -> int:
    return max(1, state.settings.min_draft_tokens)


def _networks(state: SequenceState) -> list[str]:
    return [name for name, drafter in state.caches.drafters.items() if not drafter.free]


def _free_drafts(rooms: dict[SequenceState, int]) -> list[tuple[SequenceState, Draft]]:
    """Those that are long enough to try."""
    offers = []
    for state, room in rooms.items():
        if forced := state.sampler.forced():
            offers.append((state, given_draft(FORCED, state, forced, room)))
        for name, drafter in state.caches.drafters.items():
            if drafter.free:
                (draft,) = write_drafts(name, [DraftRequest(state, min(room, drafter.longest))])
                offers.append((state, draft))
    kept = []
    for state, draft in offers:
        if len(draft) >= _shortest(state):
            kept.append((state, draft))
        else:
            accept(state, draft, 0)
    return kept


def _fastest(
    pacer: Pacer, batch: Batch, offers: Sequence[tuple[SequenceState, Draft]]
) -> tuple[dict[SequenceState, Draft], dict[SequenceState, float]]:
    """Each sequence's best free draft, cut to the length that pays most, and its expected speed."""
    copies: dict[SequenceState, Draft] = {}
    speeds: dict[SequenceState, float] = {}
    drafting = len({state for state, _ in offers})
    for state, draft in offers:
        plan = pacer.plan(draft.source, batch, drafting=drafting, most=len(draft), free=True)
        length, speed = plan.best(draft.confidence)
        if length >= _shortest(state) and speed > speeds.get(state, 1.0):
            copies[state], speeds[state] = draft.cut(length), speed
        elif not length and state not in copies:
            length = pacer.probe_length(plan, draft.confidence)
            if length >= _shortest(state):
                copies[state] = draft.cut(length)
    return copies, speeds


def _surest(offers: Sequence[tuple[SequenceState, Draft]]) -> dict[SequenceState, Draft]:
    """Each sequence's most confident free draft."""
    return dict(sorted(offers, key=lambda offer: offer[1].confidence[0]))


def _is_sure(draft: Draft | None) -> bool:
    return draft is not None and draft.confidence[0] >= _SURE_ENOUGH


def _paced_orders(
    pacer: Pacer, batch: Batch, rooms: dict[SequenceState, int], speeds: dict[SequenceState, float]
) -> tuple[str | None, list[DraftRequest]]:
    """The network that the pacer picks, for the sequences on which it should beat their free drafts."""
    states = list(rooms)
    if not states or not (networks := _networks(states[0])):
        return None, []
    plans, backlogs = {}, {}
    for name in networks:
        most = min(max(rooms.values()), states[0].caches.drafters[name].longest)
        plans[name] = pacer.plan(name, batch, drafting=len(states), most=most, free=False)
        backlogs[name] = fmean(state.caches.drafts[name].backlog(state.context(name)) for state in states)
    outlook = DraftOutlook(
        free_speed=min(speeds.get(state, 1.0) for state in states),
        generated=fmean(len(state.writer.tokens) for state in states),
        horizon=fmean(min(state.writer.budget, max(_LEAST_HORIZON, 2 * len(state.writer.tokens))) for state in states),
    )
    network, is_probe = pacer.pick(plans, backlogs, batch, outlook)
    if network is None:
        return None, []
    plan = plans[network]
    served = [state for state in states if is_probe or speeds.get(state, 1.0) <= plan.history.speed]
    return network, [
        DraftRequest(state, min(rooms[state], _length_to_order(state, plan)), plan, is_probe) for state in served
    ]


def _length_to_order(state: SequenceState, plan: Plan) -> int:
    """A draft whose confidence will not reach the host must have its length fixed before it is drawn."""
    if state.model.backend.cheap_sync or (plan.history.has_confidence_head and plan.worth_a_sync):
        return plan.longest
    return min(plan.longest, max(plan.best()[0], _shortest(state)))
