"""The logit processor for bias, bans and penalties."""

import copy
import math
from array import array
from collections import Counter
from collections.abc import Collection, Sequence

import mlx.core as mx
import numpy as np

from edgespec.session.processors.protocol import Ids, by_column
from edgespec.session.settings import Settings

_LARGEST = 1e18  # settings are held to this, so that no product of two overflows float32


def has_penalties(settings: Settings) -> bool:
    bans = settings.logit_bias or settings.min_tokens or settings.no_repeat_ngram
    return bool(bans or settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty)


class Penalties:
    """Committed tokens are tallied on the host. A draft stays on the device."""

    needs_sync = False

    def __init__(self, settings: Settings, prompt: Sequence[int], end_tokens: Collection[int], width: int) -> None:
        self._settings = settings
        self._width = width
        self._end_tokens = [token for token in end_tokens if token < width]
        self._tokens = array("i", prompt)
        self._prompt_length = len(prompt)
        size = settings.no_repeat_ngram
        ends = range(size, len(prompt) + 1) if size else ()
        self._ngrams = Counter(self._tokens[end - size : end].tobytes() for end in ends)
        # Tables by token have one more slot, which stands for every id past the width.
        window = np.minimum(self._tokens[-(settings.penalty_window or 0) :], width)
        self._seen = np.bincount(window, minlength=width + 1).astype(np.float32)  # occurrences in the window
        self._replied = np.zeros(width + 1, np.float32)  # those of them that are in the reply
        bias = np.zeros(width + 1, np.float32)
        for token, value in settings.logit_bias.items():
            bias[token] = value if value == -math.inf else _bounded(value)
        self._bias = mx.array(bias)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._tokens.append(token)
            self._tally_last(1)

    def rewind(self, count: int) -> None:
        while self._reply_length > count:
            self._tally_last(-1)
            self._tokens.pop()

    def fork(self) -> "Penalties":
        fork = copy.copy(self)
        fork._tokens, fork._ngrams = self._tokens[:], self._ngrams.copy()
        fork._seen, fork._replied = self._seen.copy(), self._replied.copy()
        return fork

    def forced(self) -> list[int]:
        return []

    def adjust(self, logits: mx.array, draft: mx.array, first: int, ids: Ids | None = None) -> mx.array:
        settings = self._settings
        count, columns = logits.shape
        visible = mx.arange(first, first + count)[:, None]  # how many draft tokens each row sees
        draft = mx.clip(draft[: first + count - 1].astype(mx.int32), 0, self._width)

        def arranged(table: mx.array) -> mx.array:
            return by_column(table, columns, ids)

        logits = logits.astype(mx.float32)
        if settings.logit_bias:
            logits = logits + arranged(self._bias)
        if self._reply_length + first < settings.min_tokens and self._end_tokens:
            early = visible < min(settings.min_tokens - self._reply_length, first + count)
            logits = logits + arranged(self._bans(mx.array(self._end_tokens), early))
        if 0 < settings.no_repeat_ngram <= len(self._tokens) + draft.size:
            logits = logits + arranged(self._ngram_bans(draft, visible))
        if settings.repetition_penalty != 1:
            # Of dividing and multiplying, a penalty is whichever lowers the logit. On a CPU, `where` is far slower.
            penalty = settings.repetition_penalty
            factor = _bounded(max(penalty, 1 / penalty))
            factors = mx.clip(arranged(self._counts(self._seen, 0, draft, visible)) * factor, 1, factor)
            logits = (mx.minimum if penalty > 1 else mx.maximum)(logits / factors, logits * factors)
        if settings.presence_penalty or settings.frequency_penalty:
            counts = arranged(self._counts(self._replied, self._prompt_length, draft, visible))
            presence, frequency = _bounded(settings.presence_penalty), _bounded(settings.frequency_penalty)
            logits = logits - (mx.minimum(counts, 1) * presence + counts * frequency)
        return logits

    def allowed(self, draft: list[int]) -> int:
        settings, size = self._settings, self._settings.no_repeat_ngram
        recent, ngrams = self._tokens[max(len(self._tokens) - size, 0) :], set()
        for index, token in enumerate(draft):
            early = self._reply_length + index < settings.min_tokens
            if settings.logit_bias.get(token) == -math.inf or (early and token in self._end_tokens):
                return index
            recent.append(token)
            if 0 < size <= len(recent):
                ngram = recent[-size:].tobytes()
                if self._ngrams[ngram] or ngram in ngrams:
                    return index
                ngrams.add(ngram)
        return len(draft)

    @property
    def _reply_length(self) -> int:
        return len(self._tokens) - self._prompt_length

    def _tally_last(self, change: int) -> None:
        """Count the last token in, with a `change` of 1, or out again."""
        window, size, last = self._settings.penalty_window, self._settings.no_repeat_ngram, len(self._tokens) - 1
        self._tally(last, change)
        if window and last >= window:
            self._tally(last - window, -change)
        if 0 < size <= len(self._tokens):
            self._ngrams[self._tokens[-size:].tobytes()] += change

    def _tally(self, index: int, change: int) -> None:
        slot = min(self._tokens[index], self._width)
        self._seen[slot] += change
        if index >= self._prompt_length:
            self._replied[slot] += change

    def _counts(self, committed: np.ndarray, start: int, draft: mx.array, visible: mx.array) -> mx.array:
        """[n, slots]: how often each token occurs in each row's window, among the tokens from index `start` on."""
        counts = mx.array(committed)[None]
        if not draft.size:
            return counts
        rows, steps = mx.arange(visible.size)[:, None], mx.arange(draft.size)
        entered = (steps < visible).astype(mx.float32)
        counts = mx.broadcast_to(counts, (visible.size, counts.size)).at[rows, draft].add(entered)

        # Draft token t pushes the token at index `oldest + t` out of the window.
        oldest = len(self._tokens) - (self._settings.penalty_window or math.inf)
        if oldest + draft.size <= start:
            return counts
        spared = max(start - int(oldest), 0)
        known = self._tokens[int(oldest) + spared : max(int(oldest) + draft.size, 0)]
        leaving = mx.concatenate([mx.array(known.tolist(), mx.int32), draft])[: draft.size - spared]
        return counts.at[rows, mx.minimum(leaving, self._width)].subtract(entered[:, spared:])

    def _ngram_bans(self, draft: mx.array, visible: mx.array) -> mx.array:
        """Bans each token that has already followed the last `no_repeat_ngram - 1` tokens of a row."""
        lead = self._settings.no_repeat_ngram - 1
        tokens = mx.concatenate([mx.array(np.array(self._tokens, np.int32)), draft])
        lengths = len(self._tokens) + visible
        repeats = mx.arange(lead, tokens.size) < lengths
        for back in range(1, lead + 1):
            repeats = repeats & (tokens[lead - back : -back] == tokens[mx.maximum(lengths - back, 0)])
        return self._bans(mx.minimum(tokens[lead:], self._width), repeats)

    def _bans(self, tokens: mx.array, applies: mx.array) -> mx.array:
        """[n, slots]: -inf at each of `tokens` ([k]) in the rows where it `applies` ([n, k] or [n, 1]), else 0."""
        count = applies.shape[0]
        return (
            mx.zeros((count, self._width + 1))
            .at[mx.arange(count)[:, None], tokens]
            .minimum(mx.where(applies, -mx.inf, 0))
        )


def _bounded(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)
