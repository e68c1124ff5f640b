"""Waiting and running sequences. Requests join and leave between rounds."""

import contextlib
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from edgespec import limits
from edgespec.drafters.protocol import Drafter
from edgespec.errors import QueueFullError, UsageError, cause_of, is_out_of_memory
from edgespec.models.model import Model
from edgespec.notices import notice_once
from edgespec.session.decoder import Decoder, Results
from edgespec.session.output.writer import ReplyWriter
from edgespec.session.request import Request
from edgespec.session.results import Activity, Chunk
from edgespec.session.round.verifying import PromptChunk
from edgespec.session.scheduling.jobs import Ticket
from edgespec.session.scheduling.prefill import encode_pictures, next_chunks, share_prefixes
from edgespec.session.scheduling.prefix_cache import PrefixCache
from edgespec.session.state import SequenceState, opening_stats

_USUAL_REPLY = 256  # tokens
_LEAST_ROWS = 256  # caches grow in blocks of up to this many
_STEP_BESIDE_REPLIES = 4  # while replies stream, a round prefills this many times fewer rows


class Scheduler:
    """Only `submit` and `activity` may be called from other threads than the one that owns MLX."""

    def __init__(self, model: Model, *, cache_bytes: int, prefix_cache_bytes: int) -> None:
        """`cache_bytes` is for the running sequences and the prefix cache together."""
        self.decoder = Decoder(model)
        self.prefixes = PrefixCache(prefix_cache_bytes)
        self.drafters: Mapping[str, Drafter] = {}
        self.sources: weakref.WeakSet[SequenceState] = weakref.WeakSet()  # live sequences that others may copy
        self._model, self._cache_bytes = model, cache_bytes
        self._waiting: deque[Ticket] = deque()
        self._running: dict[SequenceState, Ticket] = {}
        self._queued: weakref.WeakSet[SequenceState] = (
            weakref.WeakSet()
        )  # ready to prefill, but given no rows in the last round
        self._row_bytes = 0.0  # of cache, as last seen; 0 until a sequence has some
        self._lock = threading.Lock()  # of `_waiting` and `_closed`
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def activity(self) -> Activity:
        return Activity(running=len(self._running), waiting=len(self._waiting), prefix_cache_bytes=self.prefixes.nbytes)

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("This session is closed. Load the model again.")
            if len(self._waiting) >= limits.WAITING_REQUESTS:
                raise QueueFullError(f"{limits.WAITING_REQUESTS:,} requests are waiting already. Try again later.")
            self._waiting.append(ticket)

    def step(self, held: Sequence[SequenceState] = ()) -> Results:
        """One round for the submitted requests and for `held`, whose results are returned."""
        self.drop_cancelled()
        self._admit()
        states = sorted([*held, *self._running], key=lambda state: state.recorder.requested)
        results = self._round(states)
        for state, ticket in list(self._running.items()):
            result = results.get(state, [])
            if state.finished or isinstance(result, Exception):
                self.retire(state)
            ticket.deliver(result)
        return {state: results.get(state) or [state.chunk()] for state in held}

    def retire(self, state: SequenceState) -> None:
        """A sequence has ended. What it computed goes to the prefix cache."""
        self.decoder.settle()
        self._running.pop(state, None)
        self.sources.discard(state)
        with self._sharing_caches():
            self.prefixes.insert(state)

    def use(self, drafters: Mapping[str, Drafter]) -> None:
        self.decoder.settle()
        self.drafters = drafters
        self.decoder.pacer.use(drafters)
        self.prefixes.use(drafters)
        for state in self.sources:
            state.caches.use(drafters)

    def cancel_all(self) -> None:
        with self._lock:
            tickets = [*self._waiting, *self._running.values()]
        for ticket in tickets:
            ticket.cancelled.set()

    def drop_cancelled(self) -> None:
        with self._lock:
            dropped = [ticket for ticket in self._waiting if ticket.cancelled.is_set()]
            for ticket in dropped:
                self._waiting.remove(ticket)
        for ticket in dropped:
            ticket.deliver([_cancelled_while_waiting(ticket.request, self._model)])
        for state, ticket in list(self._running.items()):
            if ticket.cancelled.is_set():
                self.retire(state)
                ticket.deliver([state.cancel()])

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.prefixes = PrefixCache(0)
        self.cancel_all()
        self.drop_cancelled()

    def _round(self, states: list[SequenceState]) -> Results:
        prefilling = [state for state in states if state.to_prefill]
        if prefilling:
            self.decoder.settle()
            with self._sharing_caches():
                prefilling = share_prefixes(prefilling, self.prefixes, list(self.sources), self._queued)
            prefilling = [state for state in prefilling if state.to_prefill]
        decoding = [state for state in states if not state.to_prefill]
        budget = self._model.prompt_step // _STEP_BESIDE_REPLIES if decoding else self._model.prompt_step
        encoding = encode_pictures(prefilling)
        chunks = next_chunks([state for state in prefilling if state not in encoding], budget)
        self._queued = weakref.WeakSet(set(prefilling) - {chunk.state for chunk in chunks})
        if not (decoding or chunks):
            return encoding
        return encoding | self._advance(decoding, chunks)

    def _advance(self, decoding: list[SequenceState], chunks: list[PromptChunk]) -> Results:
        """If a round fails, each sequence tries alone, so that the failure ends only those that cause it."""
        try:
            return self.decoder.advance(decoding, chunks)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the arrays of the round
            if is_out_of_memory(error) and self.prefixes.nbytes:
                self._empty_prefix_cache(error)
                return self._advance(decoding, chunks)
            if len(decoding) + len(chunks) == 1:
                return {decoding[0] if decoding else chunks[0].state: error}
        results: Results = {}
        for state in decoding:
            results |= self._advance([state], [])
        for chunk in chunks:
            results |= self._advance([], [chunk])
        return results

    @contextlib.contextmanager
    def _sharing_caches(self) -> Iterator[None]:
        """That only saves time, so a failure in this block ends no request."""
        try:
            yield
        except Exception as error:
            self._empty_prefix_cache(error)

    def _empty_prefix_cache(self, error: Exception) -> None:
        self.prefixes.shrink(0)
        cause = "Memory ran out" if is_out_of_memory(error) else f"A cache could not be shared ({cause_of(error)})"
        notice_once(f"{cause}, so the prefix cache was emptied.")

    def _admit(self) -> None:
        if not self._waiting:
            return
        if longest := max((state.caches for state in self._running), key=lambda caches: caches.length, default=None):
            self._row_bytes = longest.nbytes / max(longest.length, _LEAST_ROWS) if longest.length else self._row_bytes
        rows = sum(_expected_rows(len(state.tokens), state.writer.budget) for state in self._running)
        while self._waiting and len(self._running) < limits.LIVE_SEQUENCES:
            request = self._waiting[0].request
            rows += _expected_rows(len(request.prompt), request.settings.max_tokens or _USUAL_REPLY)
            if self._running and not 0 < rows * self._row_bytes <= self._cache_bytes:
                break
            self.prefixes.shrink(self._cache_bytes - int(rows * self._row_bytes))
            with self._lock:
                ticket = self._waiting.popleft()
            try:
                state = SequenceState(self._model, self.drafters, request, ticket.submitted)
            except Exception as error:
                ticket.deliver(error)
                continue
            self._running[state] = ticket
            self.sources.add(state)


def _expected_rows(tokens: int, budget: int) -> int:
    return max(tokens + min(budget, _USUAL_REPLY), _LEAST_ROWS)


def _cancelled_while_waiting(request: Request, model: Model) -> Chunk:
    reply = ReplyWriter(model, request).reply(opening_stats(model, request))
    return Chunk(stats=reply.stats, reply=reply)
