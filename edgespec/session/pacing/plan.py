"""What a draft of each length is expected to gain and to cost.

    speed = (1 + expected accepted tokens) / (1 + draft cost + verify cost)

Costs are in tokens: 1 is the time that plain decoding takes for a token, so plain decoding has a speed of 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgespec.session.pacing.history import History

_BREAK_EVEN = 0.9  # a token that costs this much cannot pay, even if it is nearly always accepted
_SYNC_COST = 0.5  # on a GPU, a draft is synced to be cut only if all of its rows cost more than this


@dataclass(frozen=True)
class Plan:
    """One drafter's costs for one sequence of a round. Item n of an array is for a draft of n tokens."""

    history: History
    verifying: np.ndarray
    drafting: np.ndarray
    rollback: float  # paid when a token is rejected

    @property
    def longest(self) -> int:
        return len(self.verifying) - 1

    @property
    def can_pay(self) -> bool:
        """Whether some draft would gain more than it costs if all of it were accepted."""
        return bool(np.any(self.verifying + self.drafting < _BREAK_EVEN * np.arange(self.longest + 1)))

    @property
    def worth_a_sync(self) -> bool:
        return bool(self.verifying[-1] > _SYNC_COST)

    def best_length(self) -> int:
        """The length with the highest expected speed, for a draft that is not yet drawn."""
        tokens, cost = self._expected(self.history.acceptance ** np.arange(self.longest + 1))
        return int(np.argmax(tokens / (1 + cost + self.drafting)))

    def speeds(self, confidence: Sequence[float]) -> np.ndarray:
        """The expected speed of an n-gram draft, if it is cut to each length."""
        tokens, cost = self._expected(self.history.survival(confidence[: self.longest]))
        return tokens / (1 + cost)

    def continues(self, confidence: Sequence[float]) -> bool:
        """Whether a longer draft than this is expected to pay."""
        return bool(self.history.survival(confidence)[-1] > self.floors[min(len(confidence), self.longest)])

    @cached_property
    def floors(self) -> np.ndarray:
        """A draft of n tokens is worth going on with if the chance that all are accepted is above item n.

        It looks at every longer draft, since kernels work on several rows at once: one more may not pay where two do.
        """
        lengths, costs = np.arange(self.longest + 1), self.verifying + self.drafting
        more = lengths - lengths[:, None]  # [n, m]: from a draft of n tokens to one of m
        gains = np.cumsum(self.history.acceptance**lengths)[more] - 1
        prices = np.divide(costs - costs[:, None], gains, out=np.full(more.shape, np.inf), where=more > 0)
        return prices.min(axis=1) * self.history.speed

    def worth_verifying(self, confidence: Sequence[float]) -> int:
        """How many of the tokens that a draft model has drawn are worth their rows."""
        tokens, cost = self._expected(self.history.survival(confidence[: self.longest]))
        return int(np.argmax(tokens - self.history.speed * cost))

    def _expected(self, survival: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each length, the tokens that the round gives and the cost of verifying."""
        return survival.cumsum(), self.verifying[: len(survival)] + self.rollback * (1 - survival)
