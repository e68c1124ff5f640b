"""A sequence that a caller keeps from one reply to the next, and whose rounds run when that caller asks."""

import weakref
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from threading import Event

from edgespec.errors import UsageError
from edgespec.interrupts import uninterrupted
from edgespec.pictures import Picture
from edgespec.session.engine import Engine
from edgespec.session.handles.proposal import Proposal
from edgespec.session.request import Request
from edgespec.session.results import Chunk
from edgespec.session.saving.sequence_file import load_state
from edgespec.session.saving.state_file import StateFile
from edgespec.session.state import SequenceState

Stream = Generator[Chunk, None, None]


class SequenceHandle:
    """What `Chat` and `Sequence` are built on. At most one stream or one proposal is open on it at a time."""

    def __init__(self, engine: Engine, state: SequenceState) -> None:
        self.engine = engine
        self.proposal: Proposal | None = None
        self._state: SequenceState | None = state
        self._stream: weakref.ref[Stream] | None = None
        engine.hold(self, state)

    @classmethod
    def start(cls, engine: Engine, request: Request) -> "SequenceHandle":
        return cls(engine, engine.new_state(request))

    @property
    def closed(self) -> bool:
        return self._state is None

    @property
    def state(self) -> SequenceState:
        if self._state is None:
            raise UsageError("This sequence, or its session, is closed.")
        return self._state

    def usable(self, action: str) -> SequenceState:
        self.engine.check_thread()
        if self.proposal:
            raise UsageError(f"Cannot {action} while a proposal is pending. Accept it first.")
        return self.state

    def require_idle(self, action: str) -> SequenceState:
        """The state, with no pass in flight."""
        state = self.usable(action)
        self.engine.settle()
        return state

    def taken(self, action: str) -> SequenceState:
        """The state, with no stream open on it either."""
        self.end_stream()
        return self.require_idle(action)

    @uninterrupted()
    def begin(self, request: Request) -> None:
        self.taken("begin a new reply").begin(request)

    def fork(self) -> "SequenceHandle":
        return SequenceHandle(self.engine, self.require_idle("fork").fork())

    def prefill(self) -> None:
        while self.state.to_prefill:
            advance([self], prefill_only=True)

    def open_proposal(self, tokens: Sequence[int] | None) -> Proposal:
        state = self.require_idle("propose")
        self.proposal = Proposal(self.engine.scheduler.decoder, state, tokens)
        self.engine.scheduler.sources.discard(state)  # its caches hold rows that may not stand
        return self.proposal

    def close_proposal(self) -> None:
        self.proposal = None
        self.engine.scheduler.sources.add(self.state)

    def stream(self, cancel: Event | None = None) -> Stream:
        """Decode to the end. Closing the stream cancels the reply at the last token that it yielded."""
        self.taken("stream")
        return self.open_stream(self._chunks(cancel or Event()))

    def open_stream(self, stream: Stream) -> Stream:
        """Skip a stream's blank first chunk. A generator that has not begun would not clean up when it is closed."""
        next(stream)
        self._stream = weakref.ref(stream)
        return stream

    def end_stream(self) -> None:
        self.engine.check_thread()
        if stream := self._stream and self._stream():
            stream.close()

    def close(self, *, keep: bool = True) -> None:
        """With `keep`, what it computed goes to the prefix cache."""
        if self._state is not None:
            self.end_stream()
            self.engine.release(self, self._state, keep=keep and not self.proposal)
            self._state = self.proposal = None

    def _chunks(self, cancel: Event) -> Stream:
        delivered, waiting = len(self.state.writer.tokens), deque[Chunk]()
        try:
            yield Chunk()
            while waiting or not self.state.finished:
                self.engine.check_thread()
                if cancel.is_set():
                    waiting = deque([self._cancel(delivered)])
                elif not waiting:
                    waiting += advance([self])[0]
                chunk = waiting.popleft()
                delivered += chunk.token is not None
                yield chunk
        except (GeneratorExit, KeyboardInterrupt):
            # The garbage collector may close a stream on any thread.
            if self.engine.on_own_thread and (waiting or not self.state.finished):
                self._cancel(delivered)
            raise
        finally:
            if self.engine.on_own_thread:
                self.engine.rest()

    @uninterrupted()
    def _cancel(self, delivered: int) -> Chunk:
        self.engine.settle()
        self.state.cut(delivered)
        return self.state.cancel()


def restore(engine: Engine, file: StateFile, pictures: Mapping[str, Picture] | None = None) -> SequenceHandle | None:
    """The sequence in a state file, or None if its ids are of no use to this model."""
    engine.check_thread()
    state = load_state(file, engine.model, engine.scheduler.drafters, pictures or {})
    if state is None:
        return None
    engine.scheduler.prefixes.discard_covered(state)  # as when a chat that was closed is opened again
    return SequenceHandle(engine, state)


@uninterrupted()
def advance(sequences: Sequence[SequenceHandle], *, prefill_only: bool = False) -> list[list[Chunk]]:
    """One round for sequences of one engine. If it fails for any of them, none has gained a token."""
    engine, states = sequences[0].engine, [sequence.usable("advance") for sequence in sequences]
    counts = [len(state.writer.tokens) for state in states]
    results = engine.step(states)
    errors = [result for result in results.values() if isinstance(result, Exception)]
    if errors or prefill_only:  # a prompt that was found whole in the prefix cache goes on to decode
        engine.settle()
        for state, count in zip(states, counts, strict=True):
            if len(state.writer.tokens) > count:
                state.cut(count)
    if errors:
        raise errors[0]
    return [result for result in results.values() if not isinstance(result, Exception)]
