"""What drafts cost and gain on this machine, and whether a network should draft. It sees only numbers, and no clock."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from edgespec.drafters.protocol import Drafter
from edgespec.models.machine import machine_key
from edgespec.session.pacing.costs import ASSUMED_ROW, RoundCosts
from edgespec.session.pacing.history import History
from edgespec.session.pacing.plan import Plan
from edgespec.storage import recall, remember

FORCED = "forced"  # the source of tokens for which a logit processor left no choice

_PROBE_SHARE = 0.012  # of the time, spent on finding out whether an unused drafter would pay again
_LEAST_PROBE_SHARE = 0.003  # the same, for one that could not pay even if it were always right, in case that was noise
_SAVING_SHARE = 0.5  # of the time that a parked one used to save, so that one poor stretch does not park it for good
_COSTLY_ROW = 0.3  # tokens. A first draft row that seems to cost more is doubted, until it has been timed often
_ENOUGH_SAMPLES = 10
_CLEAR_GAIN = 1.1  # an expected speed at which a few unlucky rounds do not park a drafter
_LEAST_SAVING = 0.05  # the share of the time that reading a backlog is always hoped to save
_MOST_PROMISED = 2.0  # the speed. A network that was faster on the last reply may well not be on this one
_USUAL_BACKLOG = 12  # rows that a drafter reads in the ordinary course of a round
_SMALL_BACKLOG_COST = 3  # tokens
_BACKLOG_MARGIN = 1.8  # a costlier one must promise this many times its cost, since the promise is a rough guess
_RECENT_ROUNDS = 32  # from which the speed with no network is judged
_WHOLE_CHUNK = 32  # rows of a prompt, from which a pass costs in proportion to them
_COPY_PROBE_SHARE = 0.03  # of the time, risked on likely copies while their rows seem too costly
_LIKELY = 0.6
_PLAIN_EVERY = 64  # rounds; all costs are measured against plain rounds
_AGE_EVERY = 100
_REPLAY_SMOOTHING = 0.3
_UNMEASURED = 2  # draft tokens that may be tried with nothing known of their cost
_ROUNDS = "rounds"  # the key of the target's costs, beside each drafter's identity


@dataclass(frozen=True)
class Batch:
    """The decoding sequences of a round."""

    sequences: int
    context: int  # their mean length


@dataclass(frozen=True, kw_only=True)
class DraftOutlook:
    """What a network has to gain for a mean sequence."""

    free_speed: float  # what it can have in this round from free drafts alone
    generated: float  # the tokens of its reply so far
    horizon: float  # the tokens over which reading a backlog can pay


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one draft."""

    drafter: str
    drawn: int
    verified: int
    accepted: int
    backlog: int
    has_confidence_head: bool = False


class Pacer:
    def __init__(self, target: str, *, pads: bool = False) -> None:
        """Costs are remembered under `target`, the model's identity. `pads` is its runner's."""
        self.costs = RoundCosts()
        self.histories: dict[str, History] = {FORCED: History(0.0)}
        self.paused: dict[str, Literal["cost", "backlog"]] = {}  # the networks that are not in use, and why
        self._pads = pads
        self._key = f"{machine_key()} {target}"
        self._identities: dict[str, str] = {}
        self._replay_seconds = self._prefill_row_seconds = 0.0
        self._free_speeds: deque[float] = deque(maxlen=_RECENT_ROUNDS)
        self._rounds = self._since_plain = 0
        remembered = recall("costs", self._key)
        self._remembered = remembered if isinstance(remembered, dict) else {}
        with contextlib.suppress(TypeError, ValueError, KeyError):  # nothing, or nothing usable, is remembered
            self.costs.load(self._remembered[_ROUNDS])

    def use(self, drafters: Mapping[str, Drafter]) -> None:
        """Start afresh with these drafters, by name."""
        self.paused = {}
        self._identities = {name: drafter.identity for name, drafter in drafters.items()}
        self.histories = {FORCED: History(0.0)} | {name: History(drafter.size) for name, drafter in drafters.items()}
        for name, identity in self._identities.items():
            with contextlib.suppress(TypeError, ValueError, KeyError):
                self.histories[name].load(self._remembered[identity])

    def save(self) -> None:
        drafters = {identity: self.histories[name].export() for name, identity in self._identities.items()}
        self._remembered = self._remembered | drafters | {_ROUNDS: self.costs.export()}
        remember("costs", self._key, self._remembered)

    def needs_plain_round(self, batch: Batch) -> bool:
        """Whether it is time to measure one."""
        return self._since_plain >= (1 if self._doubts_costs(batch) else _PLAIN_EVERY)

    def plan(self, drafter: str, batch: Batch, *, drafting: int, most: int, free: bool) -> Plan:
        """The costs of up to `most` tokens for each of `drafting` sequences, if they all draft alike."""
        history, curve = self.histories[drafter], self.costs.curve(batch.sequences, batch.context)
        drawing = history.drafting(batch.sequences)
        rows_per_token = batch.sequences if self._pads else drafting
        # Costs far past what has been measured are guesses, and a long draft is a costly way to find that out.
        measured = curve.reach // rows_per_token if free else min(curve.reach // rows_per_token, drawing.reach)
        lengths = np.arange(min(most, _UNMEASURED + 2 * measured) + 1)
        return Plan(
            history,
            verifying=(curve.at(lengths * rows_per_token) - 1) * batch.sequences / drafting,
            drafting=drawing.at(lengths),
            replaying=self._replay_seconds * self._tokens_per_second(batch),
        )

    def pick(
        self, plans: Mapping[str, Plan], backlogs: Mapping[str, float], batch: Batch, outlook: DraftOutlook
    ) -> tuple[str | None, bool]:
        """The network that drafts in this round, if any, and whether that is a probe of one that is not in use."""
        choice, fastest = None, outlook.free_speed
        self._free_speeds.append(outlook.free_speed)
        for name, plan in plans.items():
            history = plan.history
            backlog_cost = self._backlog_cost(history, backlogs[name], batch)
            history.allow(_probe_share(plan))
            if history.can_spend(backlog_cost + plan.drafting[1] + plan.verifying[1]):
                return name, True
            repays = backlogs[name] <= _USUAL_BACKLOG or self._repays(history, backlog_cost, outlook)
            if repays and plan.drafting[1] < _COSTLY_ROW and self._doubts_costs(batch):
                return name, True
            gains = plan.can_pay and (not history.parked or (history.may_be_unlucky and plan.best()[1] >= _CLEAR_GAIN))
            if not (repays and gains):
                self.paused[name] = "backlog" if gains else "cost"
                continue
            self.paused.pop(name, None)
            if history.speed >= fastest:
                choice, fastest = name, history.speed
        return choice, False

    def probe_length(self, plan: Plan, confidence: Sequence[float]) -> int:
        """How much to try of a free draft whose rows seem too costly. Only a try can show that they no longer are."""
        length = min(_UNMEASURED, len(confidence), plan.longest)
        survival = plan.history.survival(confidence, length)
        # No row costs more than the plain round that it replaces, so only the rejected ones are at risk.
        risk = float(length - survival[1:].sum())
        if survival[-1] < _LIKELY:
            return 0
        plan.history.allow(_COPY_PROBE_SHARE)
        if not plan.history.can_spend(risk):
            return 0
        plan.history.spend(risk)
        return length

    def observe_prefill(self, rows: int, seconds: float) -> None:
        if rows >= _WHOLE_CHUNK:
            self._prefill_row_seconds = seconds / rows

    def knows_drafting(self, drafter: str, batch: Batch, drawn: int, backlog: int) -> bool:
        """Whether such a draft has been timed before."""
        return backlog <= _USUAL_BACKLOG and drawn <= self.histories[drafter].drafting(batch.sequences).reach

    def drafting_seconds(self, outcomes: Sequence[Outcome], batch: Batch) -> float:
        """What these drafts usually take."""
        cost = sum(self.histories[each.drafter].drafting(batch.sequences)(each.drawn) for each in outcomes)
        return cost * self.costs.plain_seconds / batch.sequences

    def observe_drafting(self, outcomes: Sequence[Outcome], batch: Batch, seconds: float) -> float:
        """Learn from the time that one network took for its drafts. Returns that, less the time of any long backlog."""
        history, usual = self.histories[outcomes[0].drafter], self.drafting_seconds(outcomes, batch)
        if seconds > usual and max(outcome.backlog for outcome in outcomes) > _USUAL_BACKLOG:
            history.catch_ups.append((seconds - usual) / sum(outcome.backlog for outcome in outcomes))
            return usual
        drawn, cost = sum(outcome.drawn for outcome in outcomes), seconds * self._tokens_per_second(batch)
        if drawn and cost:
            typical = max(1, round(drawn / len(outcomes)))
            history.drafting(batch.sequences).add(typical, cost * typical / drawn)
        return seconds

    def observe_pass(self, outcomes: Sequence[Outcome], batch: Batch, seconds: float, replay_seconds: float) -> None:
        """Learn from a round that took `seconds`, not counting drafting and replays."""
        self.costs.observe(batch.sequences, batch.context, self._rows(outcomes, batch), seconds)
        if rejected := sum(outcome.accepted < outcome.verified for outcome in outcomes):
            self._replay_seconds += _REPLAY_SMOOTHING * (replay_seconds / rejected - self._replay_seconds)

    def charge(self, outcomes: Sequence[Outcome], batch: Batch, network: str | None, drafting_seconds: float) -> None:
        """End any round, timed or not, and settle the account of the network that drafted in it."""
        rows = self._rows(outcomes, batch)
        self._rounds += 1
        self._since_plain = self._since_plain + 1 if rows else 0
        if own := [outcome for outcome in outcomes if outcome.drafter == network]:
            history = self.histories[own[0].drafter]
            share = sum(each.verified for each in own) / max(1, sum(each.verified for each in outcomes))
            verifying = (self.costs.curve(batch.sequences, batch.context)(rows) - 1) * batch.sequences * share
            replays = self._replay_seconds * sum(each.accepted < each.verified for each in own)
            cost = verifying + (drafting_seconds + replays) * self._tokens_per_second(batch)
            backlog_cost = self._backlog_cost(history, fmean(each.backlog for each in own), batch)
            history.charge(fmean(each.accepted for each in own), cost / len(own), backlog_cost)
            history.has_confidence_head = own[0].has_confidence_head
        if self._rounds % _AGE_EVERY == 0:
            self.costs.age()

    def _doubts_costs(self, batch: Batch) -> bool:
        """A machine's first prices all rest on one plain round. If that was lucky, nothing would draft to correct them.

        So while they seem high, plain rounds and probes take turns. A batch's rows often are that costly.
        """
        curve = self.costs.curve(batch.sequences, batch.context)
        return batch.sequences == 1 and curve.samples < _ENOUGH_SAMPLES and curve(1) - 1 > _COSTLY_ROW

    def _rows(self, outcomes: Sequence[Outcome], batch: Batch) -> int:
        """The rows that the target ran beyond the anchors."""
        lengths = [outcome.verified for outcome in outcomes]
        return batch.sequences * max(lengths, default=0) if self._pads else sum(lengths)

    def _backlog_cost(self, history: History, rows: float, batch: Batch) -> float:
        """Until it is timed, a network is taken to read as the target does, in proportion to its size."""
        seconds = history.seconds_per_row or history.size * self._prefill_row_seconds
        return rows * (seconds * self._tokens_per_second(batch) or history.size * ASSUMED_ROW)

    def _repays(self, history: History, backlog_cost: float, outlook: DraftOutlook) -> bool:
        """A costly backlog waits for as long as it would take, which shows whether the reply is short, or is copied."""
        if backlog_cost > max(outlook.generated, _SMALL_BACKLOG_COST):
            return False
        # In a round's time, free drafts give `free` tokens, which the network would give in free / speed of that time.
        recent = list(self._free_speeds)[-max(1, int(outlook.generated)) :]
        speed = min(history.speed, _MOST_PROMISED)
        saved_per_token = sum(max(0.0, 1 - free / speed) for free in recent) / sum(recent)
        return backlog_cost <= outlook.horizon * max(saved_per_token / _BACKLOG_MARGIN, _LEAST_SAVING)

    def _tokens_per_second(self, batch: Batch) -> float:
        return batch.sequences / self.costs.plain_seconds if self.costs.plain_seconds else 0.0


def _probe_share(plan: Plan) -> float:
    """The share of the time that may go to probing this network."""
    if not plan.can_pay:
        return _LEAST_PROBE_SHARE
    return _PROBE_SHARE + (_SAVING_SHARE * plan.history.saving if plan.history.parked else 0.0)
