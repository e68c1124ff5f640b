"""Timing rounds, and teaching the pacer from them.

To time one step of a round, the host must wait for it. That costs little on a CPU. A GPU would idle, so there only
a sample of the rounds is timed step by step, and the others are split as those were.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from edgespec.models.prompt import shared_length
from edgespec.session.output.recorder import Round
from edgespec.session.pacing.pacer import Outcome, Pacer
from edgespec.session.pacing.reasons import pacing_of
from edgespec.session.round.choosing import Choice
from edgespec.session.round.committing import Commit
from edgespec.session.round.drafting import Draft
from edgespec.session.state import SequenceState

_TIME_EVERY = 16  # rounds that may go by with nothing certain learnt
_EXPLAIN_EVERY = 16  # rounds
_MOST_AWAY = 0.15  # the share of a round that the caller may take for itself before the round's time says nothing


class Stopwatch:
    """The laps of one round, in seconds: choose, draft, build, target, away, sample and commit."""

    def __init__(self) -> None:
        self.waits = self.splits = False
        self.restart()

    def restart(self) -> None:
        self.began = self.now = time.perf_counter()
        self.laps: defaultdict[str, float] = defaultdict(float)

    def wait_for_laps(self, *, splits: bool) -> None:
        """With `splits`, it also tells sampling from the target's pass, which takes one more wait."""
        self.waits, self.splits = True, splits

    def launch(self, logits: mx.array | None, judgement: mx.array) -> None:
        """Set the device to work on a round."""
        if self.splits:
            mx.async_eval(logits)
        mx.async_eval(judgement)
        self.lap("target", logits if self.splits else judgement)
        if self.splits:
            self.lap("sample", judgement)

    def lap(self, name: str, *results: object) -> None:
        if self.waits and results:
            mx.eval(results)
        before, self.now = self.now, time.perf_counter()
        self.laps[name] += self.now - before


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What else fell into a round's time."""

    atypical: bool = False  # it ran rows of prompts too, or was taken by hand
    queued: bool = False  # it was launched before the round before it was synced
    queued_next: bool = False  # it launched the next round so


class Clock:
    def __init__(self, pacer: Pacer, *, cheap_sync: bool) -> None:
        self._pacer, self._cheap_sync = pacer, cheap_sync
        self._untimed, self._unsplit = 0, _TIME_EVERY  # rounds
        self._sample_seconds = 0.0

    @property
    def due(self) -> bool:
        """Whether the next round is timed step by step, whatever it drafts."""
        return self._cheap_sync or self._untimed >= _TIME_EVERY

    def prepare(self, watch: Stopwatch, choice: Choice) -> None:
        """Have a round timed step by step if that is due, or if the pacer has yet to see such drafting timed."""
        if self._times(choice):
            watch.wait_for_laps(splits=self._unsplit >= _TIME_EVERY)

    def _times(self, choice: Choice) -> bool:
        if self.due or not choice.network:
            return self.due
        name, states = choice.network, [order.state for order in choice.orders]
        backlog = max(state.caches.drafts[name].backlog(state.context(name)) for state in states)
        drawn = min(order.most for order in choice.orders)
        is_paced = any(order.plan for order in choice.orders)
        return is_paced and not self._pacer.knows_drafting(name, choice.batch, drawn, backlog)

    def record(self, watch: Stopwatch, choice: Choice, commits: Sequence[Commit], circumstances: Circumstances) -> None:
        """Enter a finished round in the pacer's accounts and in each reply's figures."""
        pacer, batch, laps = self._pacer, choice.batch, watch.laps
        self._judge_drafts(choice, commits)
        outcomes = [_outcome(commit) for commit in commits if commit.draft.source in pacer.histories]
        by_network = [outcome for outcome in outcomes if outcome.drafter == choice.network]
        self._unsplit = 0 if watch.splits else self._unsplit + 1
        if watch.splits:
            self._sample_seconds = laps["sample"]
        if watch.waits:
            drafting = laps["draft"]
            charged = pacer.observe_drafting(by_network, batch, drafting) if by_network else 0.0
        else:
            charged = pacer.drafting_seconds(by_network, batch)
            drafting = max(charged, laps["draft"])
        # A GPU works on while the caller is away, unless the stopwatch has waited for it.
        whole = watch.now - watch.began - (laps["away"] if watch.waits else 0.0)
        passing = max(whole - drafting - laps["commit"], laps["build"])
        typical = not circumstances.atypical and circumstances.queued == circumstances.queued_next
        certain = typical and (watch.waits or laps["away"] <= _MOST_AWAY * whole)
        if certain:
            self._observe_pass(watch, choice, outcomes, passing, circumstances)
        self._untimed = 0 if watch.waits or (certain and not by_network) else self._untimed + 1
        pacer.charge(outcomes, batch, choice.network, charged)
        for commit in commits:
            commit.state.recorder.add(self._share(commit, choice, watch, drafting, passing, len(commits)))

    def _observe_pass(
        self,
        watch: Stopwatch,
        choice: Choice,
        outcomes: Sequence[Outcome],
        seconds: float,
        circumstances: Circumstances,
    ) -> None:
        rejected = any(outcome.accepted < outcome.verified for outcome in outcomes)
        replaying = watch.laps["commit"] if rejected else 0.0
        seconds += watch.laps["commit"] - replaying
        if not (self._cheap_sync or circumstances.queued or any(outcome.verified for outcome in outcomes)):
            # Drafts must beat plain decoding at its best, when the host builds one step while the GPU runs another.
            seconds = max(watch.laps["build"], seconds - watch.laps["build"])
        if seconds > 0:
            self._pacer.observe_pass(outcomes, choice.batch, seconds, replaying)

    def _judge_drafts(self, choice: Choice, commits: Sequence[Commit]) -> None:
        """Tokens that were cut from a draft, or never chosen, are judged by those that came."""
        by_state = {commit.state: commit for commit in commits}
        drafts = [(commit, commit.draft) for commit in commits if commit.draft.source == choice.network]
        drafts += [(by_state[state], offer) for state, offer in choice.offers if state in by_state]
        for commit, draft in drafts:
            self._pacer.histories[draft.source].judge(draft.confidence, _hits(draft, commit))

    def _share(
        self, commit: Commit, choice: Choice, watch: Stopwatch, drafting: float, passing: float, sequences: int
    ) -> Round:
        by_network = commit.draft.source == choice.network
        sampling = min(self._sample_seconds, passing)
        return Round(
            drafter=commit.draft.source,
            drafted=len(commit.draft),
            accepted=commit.accepted,
            emitted=len(commit.tokens),
            draft_seconds=drafting / len(choice.orders) if by_network else watch.laps["choose"] / sequences,
            target_seconds=passing - sampling,
            sample_seconds=sampling,
            rollback_seconds=watch.laps["commit"] / sequences,
            began=watch.began,
            ended=watch.now,
            plain_seconds=float(self._pacer.costs.plain_seconds),
            pacing=self._pacing(commit.state, choice),
        )

    def _pacing(self, state: SequenceState, choice: Choice) -> str:
        stats = state.recorder.stats
        if stats.rounds % _EXPLAIN_EVERY and not state.finished:
            return stats.pacing
        return pacing_of(self._pacer, choice.batch, state.caches.drafters, state.settings.draft_tokens)


def _outcome(commit: Commit) -> Outcome:
    draft = commit.draft
    return Outcome(
        drafter=draft.source,
        drawn=draft.drawn,
        verified=len(draft),
        accepted=commit.accepted,
        backlog=draft.backlog,
        has_confidence_head=draft.has_confidence_head,
    )


def _hits(draft: Draft, commit: Commit) -> list[bool]:
    right = shared_length(draft.known, commit.tokens) if draft.known else commit.accepted
    judged = min(right + 1, len(draft.known) or len(draft), len(commit.tokens))
    return [position < right for position in range(judged)]
