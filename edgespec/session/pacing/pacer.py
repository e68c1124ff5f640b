"""What drafts cost and gain on this machine, and which draft model should draft. It sees only numbers, and no clock.

`batch` is the number of sequences that decode in a round. benchmarks/pacing measures what each rule earns.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from edgespec.drafters.protocol import Drafter
from edgespec.models.machine import machine_key
from edgespec.session.pacing.costs import ASSUMED_ROW, VerifyCosts
from edgespec.session.pacing.history import History
from edgespec.session.pacing.plan import Plan
from edgespec.storage import recall, remember

FORCED = "forced"  # the source of tokens for which a logit processor left no choice

_SMALL_BACKLOG_COST = 3  # tokens. Such a backlog is read at once
_COSTLY_ROW = 0.3  # tokens. A first draft row that seems to cost more is doubted, until it has been timed often
_ENOUGH_SAMPLES = 10  # after which that cost is believed
_WHOLE_CHUNK = 32  # rows. A shorter prefill is mostly overhead, so it gives no cost per row
_PLAIN_EVERY = 64  # rounds; all costs are measured against plain rounds
_AGE_EVERY = 256  # rounds
_FIRST_AGEING = 64  # a round: an early one, since the first samples of a process are the least reliable
_UNMEASURED = 2  # draft tokens that may be tried with nothing known of their cost
_VERIFY = "rounds"  # the key under which the target's costs are remembered, beside each drafter's identity


class Pacer:
    def __init__(self, target: str, *, pads: bool = False) -> None:
        """`target` is the model's identity. With `pads`, its runner pads a batch's drafts to the longest."""
        self.costs = VerifyCosts()
        self._pads = pads
        self._key = f"{machine_key()} {target}"
        self._prefill_row_seconds = 0.0
        self._rounds, self._since_plain, self._doubted = 0, 0, False
        self._remembered = recall("costs", self._key)
        self.use({})
        self.costs.load(self._remembered, _VERIFY)

    def use(self, drafters: Mapping[str, Drafter]) -> None:
        """Start afresh with these drafters, by name."""
        self.paused: dict[str, Literal["cost", "backlog"]] = {}  # the draft models that are not in use, and why
        self.histories = {FORCED: History(0.0)} | {name: History(drafter.size) for name, drafter in drafters.items()}
        self._drafting = {drafter.identity: self.histories[name].drafting for name, drafter in drafters.items()}
        for identity, curves in self._drafting.items():
            curves.load(self._remembered, identity)
            curves[1].age()  # or a draft model that was timed in a busy spell would never be tried in a short process

    def save(self) -> None:
        measured = {key: curves.export() for key, curves in {**self._drafting, _VERIFY: self.costs}.items()}
        self._remembered = self._remembered | measured if isinstance(self._remembered, dict) else measured
        remember("costs", self._key, self._remembered)

    def needs_plain_round(self, batch: int) -> bool:
        """Whether a round without drafts is due, as the baseline of all costs."""
        return self._since_plain >= (1 if self._doubts_costs(batch) else _PLAIN_EVERY)

    def plan(self, drafter: str, batch: int, *, drafting: int, most: int, least: int = 0) -> Plan:
        """The costs of up to `most` tokens for each of `drafting` sequences, if they all draft alike."""
        history, curve = self.histories[drafter], self.costs[batch]
        rows_per_token = self.draft_rows([1] * drafting, batch)
        # Costs far past what has been measured are guesses, and a long draft is a costly way to find that out.
        lengths = np.arange(min(most, max(least, _UNMEASURED) + 2 * (curve.reach // rows_per_token)) + 1)
        verifying = (curve.at(lengths * rows_per_token) - 1) * batch / drafting
        return Plan(history, verifying, history.drafting[batch].at(lengths), self.costs.rollback)

    def pick(
        self, plans: Mapping[str, Plan], backlogs: Mapping[str, float], batch: int, *, to_beat: float, generated: float
    ) -> tuple[str | None, bool]:
        """The draft model for this round, if any, and whether that is a probe of one that is not in use.

        `to_beat` is the speed with n-gram drafts alone, and `generated` the length of the replies so far.
        """
        choice, prefill_row = None, self.costs.in_tokens(self._prefill_row_seconds) or ASSUMED_ROW
        for name, plan in plans.items():
            history = plan.history
            pays = plan.can_pay and not history.disabled
            is_wanted = pays and history.speed >= to_beat
            # A long backlog waits for as many rounds as it costs, so a reply that is short or copied never reads it.
            history.allowance += 1 if is_wanted else history.probe_share
            budget = min(history.allowance, max(generated, _SMALL_BACKLOG_COST))
            backlog_cost = backlogs[name] * prefill_row * (history.size or plan.drafting[1])  # a head states no size
            can_catch_up = backlog_cost <= max(budget, _SMALL_BACKLOG_COST)
            self.paused.pop(name, None)
            if not (pays and can_catch_up):
                self.paused[name] = "backlog" if pays else "cost"
            if can_catch_up and plan.drafting[1] < _COSTLY_ROW and self._doubts_costs(batch):
                return name, True
            if is_wanted and can_catch_up:
                choice, to_beat = name, history.speed
            elif backlog_cost + plan.drafting[1] + plan.verifying[1] <= budget:
                return name, True
        return choice, False

    def probe_length(self, plan: Plan, confidence: Sequence[float], batch: int) -> int:
        """How much of a lookup to verify though rows seem too costly, so that they are timed again."""
        survival = plan.history.survival(confidence[:_UNMEASURED])[1:]
        risk = np.sum(self.draft_rows([1], batch) - survival)  # a row, even of padding, costs at most a token
        plan.history.allowance += plan.history.probe_share
        return len(survival) if risk <= plan.history.allowance else 0

    def observe_prefill(self, rows: int, seconds: float) -> None:
        if rows >= _WHOLE_CHUNK:
            self._prefill_row_seconds = seconds / rows

    def count_round(self, batch: int, rows: int) -> None:
        """Called for every round, timed or not, with its draft rows."""
        self._rounds += 1
        self._since_plain = self._since_plain + 1 if rows else 0
        doubted, self._doubted = self._doubted, self._doubts_costs(batch)
        was_busy = doubted and self.costs[batch](1) - 1 <= _COSTLY_ROW  # so the other first samples are high too
        if was_busy or self._rounds % _AGE_EVERY == _FIRST_AGEING:
            self.costs[batch].age()

    def draft_rows(self, lengths: Sequence[int], batch: int) -> int:
        """The rows that the target runs beyond the anchors, for drafts of these lengths."""
        return batch * max(lengths, default=0) if self._pads else sum(lengths)

    def _doubts_costs(self, batch: int) -> bool:
        """Whether a draft row seems costly on few samples. Then plain rounds and probes take turns, to gather more.

        Otherwise one slow first draft would stop all drafting. A batch is exempt, since its rows often are that costly.
        """
        curve = self.costs[batch]
        is_thin = 0 < sum(map(len, curve.samples.values())) < _ENOUGH_SAMPLES
        return batch == 1 and is_thin and curve(1) - 1 > _COSTLY_ROW
