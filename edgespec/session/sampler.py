"""How one reply's rows of logits become tokens. Its drafters draw through the same object as the target."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from edgespec.mlx_kernels import RowSettings
from edgespec.models.model import Model
from edgespec.session.processors import processors_for
from edgespec.session.processors.protocol import Ids
from edgespec.session.processors.top_p_decay import TopPDecay
from edgespec.session.request import Request


class Sampler:
    """In each method, row j is that of the token after `draft[: first + j]`, which follows the committed tokens."""

    def __init__(self, model: Model, request: Request) -> None:
        self._settings, self._begun = request.settings, request.begun
        self._start = len(request.tokens_before)
        self._count = 0  # of the reply's tokens, with those that it had begun with
        self._processors = processors_for(model, request)
        self._decay = TopPDecay(request.settings)
        self.advance(request.tokens_begun)

    @property
    def active(self) -> bool:
        """Whether a row depends on the tokens before it."""
        return bool(self._processors) or self._decay.active

    @property
    def needs_sync(self) -> bool:
        """Whether the host must know those tokens."""
        return any(processor.needs_sync for processor in self._processors)

    def rows(self, first: int, count: int) -> list[RowSettings]:
        settings = self._settings
        if settings.greedy:
            return [RowSettings()] * count
        temperature = 1.0 if settings.temperature is None else settings.temperature
        filters = settings.top_k or 0, 1.0 if settings.top_p is None else settings.top_p, settings.min_p or 0.0
        position = self._start + self._count + first
        return [RowSettings(temperature, *filters, settings.seed or 0, position + row) for row in range(count)]

    def adjust(self, logits: mx.array, draft: mx.array, first: int, ids: Ids | None = None) -> mx.array:
        for processor in self._processors:
            logits = processor.adjust(logits, draft, first, ids)
        return logits

    def top_p(self, draft: mx.array, first: int, count: int) -> mx.array | None:
        """Each row's top-p, or None if that is the one in `rows`."""
        return self._decay.values(draft, first, count) if self._decay.active else None

    def allowed(self, draft: list[int]) -> int:
        """How many of the first tokens of a draft are not banned."""
        return min((processor.allowed(draft) for processor in self._processors), default=len(draft))

    def forced(self) -> list[int]:
        """The next tokens, for as long as there is no choice."""
        return max((processor.forced() for processor in self._processors), key=len, default=[])

    def advance(self, tokens: Sequence[int]) -> None:
        self._count += len(tokens)
        self._decay.advance(tokens)
        for processor in self._processors:
            processor.advance(tokens)

    def rewind(self, count: int) -> None:
        """Go back to the first `count` tokens that were generated."""
        self._count = self._begun + count
        self._decay.rewind(self._count)
        for processor in self._processors:
            processor.rewind(self._count)

    def fork(self) -> "Sampler":
        fork = copy.copy(self)
        fork._processors, fork._decay = [processor.fork() for processor in self._processors], self._decay.fork()
        return fork
