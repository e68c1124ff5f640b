"""The one decoding loop, for every drafter, model and back end. `_launch` and `_land` are the two halves of a round."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from edgespec.errors import EdgespecError
from edgespec.mlx_kernels import Verdict
from edgespec.models.model import Model
from edgespec.session.pacing.clock import Circumstances, Clock, Stopwatch
from edgespec.session.pacing.pacer import Pacer
from edgespec.session.results import Chunk
from edgespec.session.round.choosing import Choice, batch_of, choose, drafts_of
from edgespec.session.round.committing import Commit, chunks_of, commit
from edgespec.session.round.drafting import EMPTY, Draft, accept
from edgespec.session.round.verifying import Judgement, PromptChunk, Scores, VerifyPass, judge, run_target, score, undo
from edgespec.session.state import SequenceState

Results = dict[SequenceState, list[Chunk] | Exception]

_TIDY_EVERY = 256  # rounds between returning MLX's spare buffers, which otherwise grow with the context


@dataclass(frozen=True, eq=False)
class PendingRound:
    """A round that the device is working on."""

    states: list[SequenceState]
    choice: Choice
    verify_pass: VerifyPass
    scores: Scores
    judgement: Judgement
    watch: Stopwatch
    queued: bool = False  # it runs on anchors that the host did not have yet


class Decoder:
    """Where a sync is not cheap, the next round is already in flight when `advance` returns."""

    def __init__(self, model: Model) -> None:
        self.pacer = Pacer(model.identity, pads=model.runner.pads)
        self._clock = Clock(self.pacer, cheap_sync=model.backend.cheap_sync)
        self._next: PendingRound | None = None
        self._rounds = 0

    def advance(self, states: list[SequenceState], chunks: Sequence[PromptChunk] = ()) -> Results:
        """Give each of `states` at least one more token, and prefill the chunks in the same pass.

        If it raises, every sequence is as it was before.
        """
        if chunks or (self._next and self._next.states != states):
            self.settle()
        if not states:
            return self._prefill(chunks)
        flight, self._next = self._next, None
        flight = self._resumed(flight) if flight else self._launch(states, chunks)
        with self._undoing(flight.verify_pass):
            if self._may_queue(flight):
                self._next = self._queue_after(flight)
            results = self._land(flight, flight.judgement.sync())
        if not (self._next or self._clock.due or chunks or _any_ended(results)):
            with contextlib.suppress(Exception):  # it will fail again in its own turn, and be reported then
                self._next = self._launch(states)
        return results

    def settle(self) -> None:
        """Undo the round in flight, so that every cache agrees with its tokens."""
        if self._next:
            flight, self._next = self._next, None
            undo(flight.verify_pass)
            for state, draft in zip(flight.states, flight.verify_pass.drafts, strict=True):
                accept(state, draft, 0)

    def draft_for(self, state: SequenceState) -> Draft:
        """The draft that a round would try."""
        self.settle()
        with _cutting_back([state]):
            return drafts_of(choose(self.pacer, [state]), [state])[0]

    def try_draft(self, state: SequenceState, draft: Draft) -> tuple[PendingRound, Verdict]:
        """The first half of a round that is taken by hand."""
        self.settle()
        flight = self._run([state], Choice(batch_of([state])), [draft], (), Stopwatch())
        with self._undoing(flight.verify_pass):
            return flight, flight.judgement.sync()[0]

    def finish(self, flight: PendingRound, verdict: Verdict) -> Results:
        """Its second half. The caller's time falls into such a round, so the pacer learns no cost from it."""
        self.settle()
        flight.watch.lap("away")
        with self._undoing(flight.verify_pass):
            return self._land(flight, [verdict], by_hand=True)

    # A round

    def _launch(self, states: list[SequenceState], chunks: Sequence[PromptChunk] = ()) -> PendingRound:
        watch = Stopwatch()
        with _cutting_back(states):
            choice = choose(self.pacer, states)
            self._clock.prepare(watch, choice)
            watch.lap("choose")
            drafts = drafts_of(choice, states)
            watch.lap("draft", *(draft.tokens for draft in drafts if draft))
            return self._run(states, choice, drafts, chunks, watch)

    def _run(
        self,
        states: list[SequenceState],
        choice: Choice,
        drafts: Sequence[Draft],
        chunks: Sequence[PromptChunk],
        watch: Stopwatch,
        anchors: mx.array | None = None,
    ) -> PendingRound:
        ahead = 0 if anchors is None else 1
        verify_pass = run_target(states, drafts, chunks, anchors)
        with self._undoing(verify_pass):
            scores = score(verify_pass, ahead)
            judgement = judge(verify_pass, scores)
            watch.lap("build")
            watch.launch(verify_pass.logits, judgement.array)
        return PendingRound(states, choice, verify_pass, scores, judgement, watch, queued=bool(ahead))

    def _land(self, flight: PendingRound, verdicts: Sequence[Verdict], *, by_hand: bool = False) -> Results:
        verify_pass, watch = flight.verify_pass, flight.watch
        circumstances = Circumstances(
            atypical=by_hand or bool(verify_pass.prefilling), queued=flight.queued, queued_next=bool(self._next)
        )
        results = self._commit_chunks(verify_pass, watch)
        if any(verdict.tokens[-1] < 0 for verdict in verdicts):
            self.settle()
        ends = [
            commit(*each, flight.scores)
            for each in zip(verify_pass.decoding, verify_pass.drafts, verdicts, strict=True)
        ]
        watch.lap("commit")
        self._clock.record(watch, flight.choice, [end for end in ends if isinstance(end, Commit)], circumstances)
        for state, end in zip(flight.states, ends, strict=True):
            results[state] = end if isinstance(end, EdgespecError) else chunks_of(end, watch.now)
        if _any_ended(results):
            self.settle()
        elif self._next:
            self._next.watch.restart()  # the device turns to it only now
        self._rounds += 1
        if self._rounds % _TIDY_EVERY == 0:
            mx.clear_cache()
        return results

    def _prefill(self, chunks: Sequence[PromptChunk]) -> Results:
        watch = Stopwatch()
        verify_pass = run_target([], [], chunks)
        with self._undoing(verify_pass):
            return self._commit_chunks(verify_pass, watch)

    def _commit_chunks(self, verify_pass: VerifyPass, watch: Stopwatch) -> Results:
        if verify_pass.prefilling:
            mx.eval([(part.state.caches.target.arrays(), part.features) for part in verify_pass.prefilling])
            mx.clear_cache()
        watch.lap("target")
        rows = sum(part.tokens.size for part in verify_pass.prefilling)
        self.pacer.observe_prefill(rows, watch.now - watch.began)
        for part in verify_pass.prefilling:
            part.state.commit_prompt_rows(part.mark, part.features)
            part.state.recorder.add_prefill(part.tokens.size, (watch.now - watch.began) * part.tokens.size / rows)
        return {part.state: [part.state.chunk()] for part in verify_pass.prefilling}

    # Keeping a GPU busy

    def _may_queue(self, flight: PendingRound) -> bool:
        """A plain step needs only the last token, which the device has, so it need not wait for the host."""
        choice, verify_pass = flight.choice, flight.verify_pass
        if self._clock.due or not choice.plain or choice.measures_plain or verify_pass.prefilling:
            return False
        return all(state.writer.budget > 1 and not state.sampler.needs_sync for state in flight.states)

    def _queue_after(self, flight: PendingRound) -> PendingRound:
        states, anchors = flight.states, mx.maximum(flight.judgement.array, 0)
        return self._run(states, Choice(flight.choice.batch), [EMPTY] * len(states), (), Stopwatch(), anchors)

    def _resumed(self, flight: PendingRound) -> PendingRound:
        flight.watch.lap("away")
        if not flight.queued:
            return flight
        # This step is already plain. A draft that is wanted now only keeps the next one from being queued.
        with self._undoing(flight.verify_pass):
            choice = choose(self.pacer, flight.states)
            for state, copy in choice.copies.items():
                accept(state, copy, 0)
        return replace(flight, choice=choice)

    @contextlib.contextmanager
    def _undoing(self, verify_pass: VerifyPass) -> Iterator[None]:
        """After an error in the block, the sequences are as they were before the verify_pass."""
        with _cutting_back([part.state for part in (*verify_pass.decoding, *verify_pass.prefilling)]):
            try:
                yield
            except BaseException:
                self._next = None
                undo(verify_pass)
                raise


@contextlib.contextmanager
def _cutting_back(states: Sequence[SequenceState]) -> Iterator[None]:
    counts = [len(state.writer.tokens) for state in states]
    try:
        yield
    except BaseException:
        for state, count in zip(states, counts, strict=True):
            state.cut(count)
        raise


def _any_ended(results: Results) -> bool:
    return any(state.finished or isinstance(result, Exception) for state, result in results.items())
