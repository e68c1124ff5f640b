"""The chunks in which a prompt that has not been sent is prefilled: first the target's, then each drafter's."""

import time
from collections.abc import Callable
from functools import partial

from edgespec.session.decoder import Decoder
from edgespec.session.results import TARGET
from edgespec.session.round.verifying import PromptChunk
from edgespec.session.state import SequenceState

_SECONDS = 0.2  # that a chunk should take, since a request may have to wait for it
_LEAST_ROWS = 16  # a pass of fewer waits for the weights, and is not much shorter


class IdleChunks:
    """Each model's chunks grow or shrink to about the same short time."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._rows: dict[str, int] = {}  # by the drafter's name, or `TARGET`

    def read(self, state: SequenceState, end: int) -> bool:
        """Prefill one chunk of a sequence's first `end` tokens, and say whether there was one."""
        readers: dict[str, Callable[[int], bool]] = {TARGET: partial(self._read_target, state, end)}
        if state.settings.draft_tokens != 0:
            for name, draft in state.caches.drafts.items():
                readers[name] = partial(draft.read_ahead, state.context(name), end)
        for name, read in readers.items():
            rows, began = self._rows.get(name, _LEAST_ROWS), time.perf_counter()
            if read(rows):
                self._rows[name] = min(next_rows(rows, time.perf_counter() - began), state.model.prompt_step)
                return True
        return False

    def _read_target(self, state: SequenceState, end: int, rows: int) -> bool:
        """A pinned chunk is read whole or not at all, or its rows would round otherwise than the request's own."""
        start, is_pinned = state.caches.length, state.model.pinned_chunks
        if start >= end:
            return False
        stop = state.chunk_end(min(rows, end - start))
        if stop > end or (is_pinned and stop == len(state.tokens) - 1):
            return False
        if state.request.prompt.prepare(start):
            self._decoder.advance([], [PromptChunk(state, stop)])
        return True


def next_rows(rows: int, seconds: float) -> int:
    """The size of the next chunk. It grows by the least step, since a chunk may have been quick for lack of rows."""
    fitting = int(rows * _SECONDS / seconds) // _LEAST_ROWS * _LEAST_ROWS
    return max(_LEAST_ROWS, min(fitting, rows + _LEAST_ROWS))
