"""A caller's hold on a sequence that the scheduler keeps, idle, from one reply to the next."""

import contextlib
import sys
import time
import weakref
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from threading import Event

from edgespec.closing import Closing
from edgespec.errors import UsageError
from edgespec.interrupts import uninterrupted
from edgespec.pictures import Picture
from edgespec.session.engine import Engine
from edgespec.session.request import Request
from edgespec.session.results import Chunk
from edgespec.session.saving.sequence_file import load_state
from edgespec.session.saving.state_file import StateFile
from edgespec.session.scheduling.proposal import Proposal
from edgespec.session.scheduling.scheduler import ScheduledSequence
from edgespec.session.state import SequenceState

Stream = Generator[Chunk, None, None]


class SequenceHandle(Closing):
    """What `Chat` and `Sequence` are built on. At most one stream or one proposal is open on it at a time."""

    def __init__(self, engine: Engine, state: SequenceState) -> None:
        self.engine = engine
        self._scheduled: ScheduledSequence | None = engine.scheduler.add(state, self)
        self._stream: weakref.ref[Stream] | None = None

    @classmethod
    def start(cls, engine: Engine, request: Request) -> "SequenceHandle":
        return cls(engine, SequenceState(engine.model, engine.check_usable().drafters, request))

    @property
    def closed(self) -> bool:
        return self._scheduled is None

    @property
    def scheduled(self) -> ScheduledSequence:
        if self._scheduled is None:
            raise UsageError("This sequence, or its session, is closed.")
        return self._scheduled

    @property
    def state(self) -> SequenceState:
        """For reading its tokens and its reply. To touch its caches, use `require_idle`."""
        return self.scheduled.state

    def require_no_proposal(self, action: str) -> ScheduledSequence:
        self.engine.check_thread()
        if self.scheduled.proposal:
            raise UsageError(f"Cannot {action} while a proposal is pending. Accept it first.")
        return self.scheduled

    @uninterrupted()
    def require_idle(self, action: str) -> SequenceState:
        scheduled = self.require_no_proposal(action)
        return self.engine.scheduler.checkout(scheduled)

    @uninterrupted()
    def begin(self, request: Request) -> None:
        self.end_stream()
        self.require_idle("begin a new reply").begin(request)
        self.scheduled.admitted, self.scheduled.preempted = time.perf_counter(), False
        self.scheduled.forget_setbacks()

    def fork(self) -> "SequenceHandle":
        return SequenceHandle(self.engine, self.require_idle("fork").fork())

    def propose(self, tokens: Sequence[int] | None) -> Proposal:
        while not _step([self], prefill_only=True)[0] or self.state.to_prefill:
            pass
        with uninterrupted():
            return self.engine.scheduler.propose(self.scheduled, tokens)

    def stream(self, cancel: Event | None = None, *, batched: bool = False) -> Stream:
        """Decode to the end. Closing the stream cancels the reply at the last token that it yielded.

        Streams that are `batched` share their rounds, so reading any of them advances them all.
        """
        self.end_stream()
        self.require_no_proposal("stream")
        return self.open_stream(self._chunks(cancel or Event(), batched))

    def open_stream(self, stream: Stream) -> Stream:
        """Skip a stream's blank first chunk. A generator that has not begun would not clean up when it is closed."""
        next(stream)
        self._stream = weakref.ref(stream)
        return stream

    def end_stream(self) -> None:
        self.engine.check_thread()
        if stream := self._stream and self._stream():
            stream.close()

    @uninterrupted()
    def close(self, *, keep: bool = True) -> None:
        """With `keep`, what it computed goes to the prefix cache."""
        if self._scheduled is not None:
            self.end_stream()
            self.engine.scheduler.finish(self._scheduled, keep=keep)
            self._scheduled = None

    def _chunks(self, cancel: Event, batched: bool) -> Stream:
        delivered, waiting = len(self.state.writer.tokens), deque[Chunk]()
        try:
            if batched:
                self.scheduled.unread = waiting
            yield Chunk()
            while waiting or not self.state.finished:
                self.engine.check_thread()
                if cancel.is_set():
                    waiting.clear()
                    waiting.append(self._cancel(delivered))
                elif not waiting:
                    waiting += self._advance(cancel) or [self.state.chunk()]
                chunk = waiting.popleft()
                delivered += chunk.token is not None
                yield chunk
        except (GeneratorExit, KeyboardInterrupt):
            # The garbage collector may close a stream on any thread, and while Python exits.
            if self.engine.on_own_thread and not sys.is_finalizing() and (waiting or not self.state.finished):
                self._cancel(delivered)
            raise
        finally:
            if self._scheduled:
                self._scheduled.unread = None
            if self.engine.on_own_thread:
                self.engine.release_idle_resources()

    def _advance(self, cancel: Event) -> list[Chunk]:
        """One round, which a batched stream shares with the others. They get their chunks when they are next read."""
        sequences = self.engine.scheduler.sequences if self.scheduled.unread is not None else []
        unread = {
            handle: each.unread
            for each in sequences
            if each.unread is not None and each is not self.scheduled and not each.state.finished
            if isinstance(handle := each.handle and each.handle(), SequenceHandle)
        }
        if unread:
            # An error is met again, alone, by the stream that it belongs to. Ctrl-C must not drop the others' chunks.
            with uninterrupted(), contextlib.suppress(Exception):
                own, *others = advance([self, *unread], cancel)
                for waiting, chunks in zip(unread.values(), others, strict=True):
                    waiting.extend(chunks)
                return own
        return advance([self], cancel)[0]

    @uninterrupted()
    def _cancel(self, delivered: int) -> Chunk:
        self.require_idle("cancel").cut(delivered)
        return self.state.cancel()


def restore(engine: Engine, file: StateFile, pictures: Mapping[str, Picture] | None = None) -> SequenceHandle | None:
    """The sequence in a state file, or None if its ids are of no use to this model."""
    scheduler = engine.check_usable()
    state = load_state(file, engine.model, scheduler.drafters, pictures or {}, scheduler.budget_bytes)
    if state is None:
        return None
    scheduler.prefixes.discard_covered(state)  # as when a chat that was closed is opened again
    return SequenceHandle(engine, state)


def advance(handles: Sequence[SequenceHandle], cancel: Event | None = None) -> list[list[Chunk]]:
    """One step of their engine. A sequence that must wait gives no chunk. If any fails, none has gained a token.

    After an eviction it goes on until there is a token, since what is rebuilt can be evicted again between steps.
    """
    while True:
        chunks = _step(handles)
        has_token = any(chunk.token is not None for own in chunks for chunk in own)
        if has_token or not any(handle.scheduled.evicted for handle in handles) or (cancel and cancel.is_set()):
            return chunks


@uninterrupted()
def _step(handles: Sequence[SequenceHandle], *, prefill_only: bool = False) -> list[list[Chunk]]:
    engine, sequences = handles[0].engine, [handle.require_no_proposal("advance") for handle in handles]
    counts = [len(sequence.state.writer.tokens) for sequence in sequences]
    for sequence in sequences:
        engine.scheduler.wake(sequence, prefill_only=prefill_only)
    engine.step(more_to_come=True)
    if errors := [sequence.output.end for sequence in sequences if isinstance(sequence.output.end, Exception)]:
        for sequence, count in zip(sequences, counts, strict=True):
            engine.scheduler.checkout(sequence).cut(count)
        raise errors[0]
    if all(sequence.state.finished for sequence in sequences):
        engine.release_idle_resources()
    return [list(iter(sequence.output.take, None)) for sequence in sequences]
