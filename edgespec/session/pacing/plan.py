"""What a draft of each length is expected to gain and to cost.

    speed = (1 + expected accepted tokens) / (1 + draft cost + verify cost)

Costs are in tokens: 1 is the time that plain decoding takes for a token, so plain decoding has a speed of 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgespec.session.pacing.history import History

_BREAK_EVEN = 0.97  # a token that costs this much cannot pay, even if it is always accepted
_SYNC_COST = 0.15  # on a GPU, one more sync is worth it if cutting the draft could save this much


@dataclass(frozen=True)
class Plan:
    """One drafter's costs for one sequence of a round. Item n of an array is for a draft of n tokens."""

    history: History
    verifying: np.ndarray
    drafting: np.ndarray
    replaying: float  # paid when a token is rejected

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

    def best(self, confidence: Sequence[float] = ()) -> tuple[int, float]:
        """The length with the highest expected speed, and that speed. With `confidence`, of a draft already made."""
        accepted, cost = self._expected(confidence, min(len(confidence) or self.longest, self.longest))
        speeds = (1 + accepted) / (1 + cost + (0 if confidence else self.drafting))
        return int(speeds.argmax()), float(speeds.max())

    def continues(self, confidence: Sequence[float]) -> bool:
        """Whether a longer draft than this is expected to beat a new round."""
        drawn = min(len(confidence), self.longest)
        return bool(self.history.survival(confidence, drawn)[-1] > self.floors[drawn])

    @cached_property
    def floors(self) -> np.ndarray:
        """Item n: a draft of n tokens is worth going on with if the chance that all are accepted is above this."""

        def growth(values: np.ndarray) -> np.ndarray:  # [n, m]: from a draft of n tokens to one of m
            return values - values[:, None]

        survival, speed = self.history.survival((), self.longest), self.history.speed
        gain = growth(survival.cumsum() + speed * self.replaying * survival) / survival[:, None]
        cost = speed * (growth(self.verifying) + np.maximum(growth(self.drafting), 0))
        return np.divide(cost, gain, out=np.full_like(cost, np.inf), where=np.triu(gain > 0, 1)).min(axis=1)

    def worth_verifying(self, confidence: Sequence[float]) -> int:
        """How many of the tokens already drawn are worth their rows."""
        accepted, cost = self._expected(confidence, min(len(confidence), self.longest))
        return int((accepted - self.history.speed * cost).argmax())

    def _expected(self, confidence: Sequence[float], length: int) -> tuple[np.ndarray, np.ndarray]:
        survival = self.history.survival(confidence, length)
        return survival.cumsum() - 1, self.verifying[: length + 1] + self.replaying * (1 - survival)
