"""A sequence of token ids that the target continues."""

import os
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from threading import Event
from typing import Unpack

from edgespec.closing import Closing
from edgespec.errors import UsageError
from edgespec.interrupts import uninterrupted
from edgespec.models.protocols import Mark
from edgespec.session.engine import Engine
from edgespec.session.handles.handle import SequenceHandle, Stream, advance
from edgespec.session.request import RawPrompt, Request, raw_request, token_ids
from edgespec.session.results import Chunk, Reply
from edgespec.session.saving.sequence_file import save_state
from edgespec.session.scheduling.proposal import Proposal
from edgespec.session.settings import Settings, SettingsArguments


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A place in one sequence's reply. `length` counts the prompt too."""

    length: int


class Sequence(Closing):
    """Token ids that the target continues, with no chat template. `Session.sequence` makes one."""

    def __init__(self, handle: SequenceHandle) -> None:
        self.paused = False
        self._handle = handle
        self._checkpoints: weakref.WeakKeyDictionary[Checkpoint, Mark] = weakref.WeakKeyDictionary()

    @property
    def tokens(self) -> list[int]:
        """A copy of all the ids so far: the prompt's, then the reply's."""
        return list(self._handle.state.tokens)

    @property
    def settings(self) -> Settings:
        """The present reply's settings, with the seed that was drawn if none was given."""
        return self._handle.state.settings

    @property
    def finished(self) -> bool:
        """Whether the reply has ended, for any reason."""
        return self._handle.state.finished

    @property
    def reply(self) -> Reply:
        """The reply so far. Until it ends, its `finish_reason` is "cancelled"."""
        return self._handle.state.reply

    def stream(self, *, cancel: Event | None = None) -> Stream:
        """Decode to the end. Closing the stream cancels the reply at the last token that it yielded."""
        self._end_stream()
        return self._handle.stream(cancel)

    def run(self, *, cancel: Event | None = None) -> Reply:
        """Decode to the end, and return the whole reply."""
        deque(self.stream(cancel=cancel), maxlen=0)
        return self.reply

    def restart(self, prompt: RawPrompt, **settings: Unpack[SettingsArguments]) -> None:
        """Begin a new reply, reading only what differs from the ids in the cache."""
        self._begin(raw_request(self._handle.state.model, prompt, Settings().replace(**settings)))

    def continue_reply(self, *, cancel: Event | None = None, **settings: Unpack[SettingsArguments]) -> Stream:
        """Stream more of a reply, as if it had never ended. Its chunks and `reply` hold only the new part."""
        self._end_stream()
        request, tokens = self._handle.state.request, self._handle.state.writer.tokens
        longer = replace(request, prompt=request.prompt.extended(tokens), begun=request.begun + len(tokens))
        self._begin(replace(longer, settings=self.settings.replace(**settings), prediction=None))
        return self.stream(cancel=cancel)

    def checkpoint(self) -> Checkpoint:
        """Mark the present end of the reply, for `restore` to go back to."""
        self._forget_lost_checkpoints()
        state = self._handle.require_idle("take a checkpoint")
        checkpoint = Checkpoint(len(state.tokens))
        self._checkpoints[checkpoint] = state.caches.target.mark()
        return checkpoint

    @uninterrupted()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint, withdrawing any pending proposal. Later checkpoints become invalid."""
        if checkpoint not in self._checkpoints:
            raise UsageError("This checkpoint is another sequence's, or the sequence has since gone back past it.")
        self._end_stream()
        if proposal := self._handle.scheduled.proposal:
            self._handle.scheduled.proposal = None
            proposal.withdraw()
        if checkpoint not in self._checkpoints:
            raise UsageError("This checkpoint lay past the last token of a stream that was left unfinished.")
        mark = self._checkpoints.pop(checkpoint)  # for good, if the rest fails
        state = self._handle.require_idle("restore")
        state.cut(checkpoint.length - len(state.request.prompt), mark)
        self._forget_lost_checkpoints()
        self._checkpoints[checkpoint] = mark

    def fork(self, **settings: Unpack[SettingsArguments]) -> "Sequence":
        """An independent copy. It keeps the seed, and so gives the same tokens, unless a setting is changed."""
        state = self._handle.require_idle("fork").fork()
        if settings or state.writer.finish_reason == "cancelled":
            state.change_settings(self.settings.replace(**settings))
        return Sequence(SequenceHandle(self._handle.engine, state))

    def propose(self, tokens: Iterable[int] | None = None) -> list[int]:
        """Begin a round with the drafter's draft, or with `tokens`. Returns the draft, less what cannot be emitted."""
        self._end_stream()
        if self._handle.require_no_proposal("propose").state.finished:
            raise UsageError("This sequence has finished. Restore a checkpoint, or restart it.")
        given = None if tokens is None else token_ids(tokens, "A draft must be token ids")
        return list(self._handle.propose(given).tokens)

    def verify(self) -> int:
        """How many tokens of the pending proposal the target agrees with. Nothing is committed."""
        return self._pending().verdict().accepted

    @uninterrupted()
    def accept(self, count: int | None = None) -> list[Chunk]:
        """Commit the agreed tokens, or the first `count` of them, and the target's next token."""
        proposal = self._pending()
        verdict = proposal.verdict(count)
        self._handle.scheduled.proposal = None
        return proposal.accept(verdict)

    def save(self, path: str | os.PathLike[str], *, caches: bool = True) -> None:
        """Write a state file for `Session.resume_sequence`. Without `caches` it is prefilled when resumed."""
        save_state(path, {"kind": "sequence"}, self._handle.require_idle("save"), caches=caches)

    def close(self) -> None:
        """Hand the KV cache to the prefix cache, and forget the checkpoints."""
        self._handle.close()
        self._checkpoints.clear()

    def _pending(self) -> Proposal:
        self._handle.engine.check_thread()
        if (proposal := self._handle.scheduled.proposal) is None:
            raise UsageError("No proposal is pending. Call propose first.")
        return proposal

    @uninterrupted()
    def _begin(self, request: Request) -> None:
        self._handle.begin(request)
        self._checkpoints.clear()

    def _end_stream(self) -> None:
        self._handle.end_stream()
        self._forget_lost_checkpoints()

    def _forget_lost_checkpoints(self) -> None:
        """A stream that is cancelled goes back to the last token that it yielded."""
        for checkpoint in list(self._checkpoints):
            if checkpoint.length > len(self._handle.state.tokens):
                del self._checkpoints[checkpoint]


def advance_sequences(engine: Engine, sequences: Iterable[Sequence]) -> list[list[Chunk]]:
    """`Session.advance`."""
    given = list(sequences)
    if len(set(given)) < len(given) or any(sequence._handle.engine is not engine for sequence in given):
        raise UsageError("A round takes sequences of this session, each of them once.")
    for sequence in given:
        sequence._end_stream()
    active = [sequence for sequence in given if not sequence.finished and not sequence.paused]
    rounds = advance([sequence._handle for sequence in active]) if active else []
    chunks = {each: own or [each._handle.state.chunk()] for each, own in zip(active, rounds, strict=True)}
    return [chunks.get(sequence, []) for sequence in given]
