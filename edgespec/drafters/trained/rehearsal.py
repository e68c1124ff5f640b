"""One draft made while loading, so that a drafter that cannot run fails then, and not in every reply."""

from collections.abc import Sequence

import mlx.core as mx

from edgespec.drafters.protocol import Context, DraftState
from edgespec.models.caches.features import Features
from edgespec.models.model import Model
from edgespec.models.protocols import Rows

TOKENS = (0, 1, 2)


def rehearse(state: DraftState, target: Model, taps: Sequence[int]) -> None:
    """It also pays the costs of a first pass, which the pacer would take for those of every pass."""
    cache, features = target.runner.new_cache(), Features()
    rows = target.runner.run([Rows(mx.array(TOKENS[:-1]), cache, 0)], taps).features
    assert rows is not None
    features.write(0, rows)
    state.propose(Context(TOKENS, features, cache), _Writer())


class _Writer:
    room = 1

    def draw(self, logits: mx.array, ids: mx.array | None = None, confidence: mx.array | None = None) -> mx.array:
        if mx.isnan(logits).any():
            raise ValueError("its logits are not numbers")
        self.room = 0
        return mx.zeros(len(logits), mx.int32)

    def copy(self, tokens: Sequence[int], confidence: Sequence[float]) -> None: ...

    def guess(self, logits: mx.array, ids: mx.array, after: Sequence[int]) -> tuple[int, float]:
        return int(self.draw(logits, ids)), 1.0

    def wants_more(self, confidence: Sequence[float]) -> bool:
        return False
