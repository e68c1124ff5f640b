"""How one drafter has been doing lately: what its drafts cost, and how likely they are to be accepted."""

from bisect import bisect
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgespec import limits
from edgespec.session.pacing.costs import Curve

CONFIDENCE_EDGES = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98)
_PRIOR_ACCEPTANCE = 0.7
_PRIOR_WEIGHT = 3.0  # how many observations it is worth
_CONFIDENCE_WEIGHT = 12.0  # how many a drafter's own confidence is worth, so that a lucky run does not make it sure
_POSITION_DECAY = 0.98  # for each draft
_BIN_DECAY = 0.99  # for each token in a bin of confidence
_SPEED_SMOOTHING = 0.1
_SAVING_SMOOTHING = 0.03
_SAVING_DECAY = 0.7  # for each probe that leaves it parked
_LEAST_BALANCE, _MOST_BALANCE = -1.0, 4.0  # the most is what a drafter can lose before it is parked
_MOST_BAD_LUCK = 2.0  # tokens


class History:
    """Costs are in tokens, for one sequence: 1 is the time that plain decoding takes for a token."""

    def __init__(self, size: float) -> None:
        self.size = size  # the cost of a draft token, until one is timed
        self.has_confidence_head = False
        self.catch_ups: deque[float] = deque(maxlen=4)  # seconds for each row of a backlog
        self.saving = 0.0  # the share of the time that it has saved over the longer run
        self._drafting: dict[int, Curve] = {}
        self._balance = 1.5  # tokens accepted lately, less their cost
        self._allowance = 0.0  # what may be spent on a probe, while it is not in use
        self._accepted, self._cost = 1.0, 0.3  # of a typical round
        self._tries, self._hits = np.zeros((2, limits.DRAFT_TOKENS))
        self._binned = [(0.0, 0.0)] * (len(CONFIDENCE_EDGES) + 1)  # tries, and hits beyond the confidence

    @property
    def parked(self) -> bool:
        return self._balance < 0

    @property
    def may_be_unlucky(self) -> bool:
        """Whether a parked drafter has lost so little since that chance could explain it."""
        return self._allowance > -_MOST_BAD_LUCK

    @property
    def seconds_per_row(self) -> float:
        """Of a backlog. It errs low, since a drafter that seems too costly to probe is seldom measured again."""
        return min(self.catch_ups) if len(self.catch_ups) > 1 else 0.0

    @property
    def speed(self) -> float:
        """Its recent speed, as a multiple of plain decoding's; at least 1."""
        return max(1.0, (1 + self._accepted) / (1 + self._cost))

    def drafting(self, sequences: int) -> Curve:
        """The cost of a draft by the tokens drawn. There is one curve for each doubling of the batch."""
        return self._drafting.setdefault(sequences.bit_length(), Curve(0, self.size))

    def corrections(self) -> list[float]:
        """For each bin of confidence, how much more often its tokens are accepted than the drafter claims."""
        return [surplus / (tries + _CONFIDENCE_WEIGHT) for tries, surplus in self._binned]

    def survival(self, confidence: Sequence[float], length: int) -> np.ndarray:
        """[length + 1]: the chance that the first n tokens are all accepted, given the confidence of those drawn."""
        overall = (self._hits.sum() + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT) / (self._tries.sum() + _PRIOR_WEIGHT)
        chances = ((self._hits + overall * _PRIOR_WEIGHT) / (self._tries + _PRIOR_WEIGHT))[:length]
        corrections = self.corrections()
        for position, claimed in enumerate(confidence[:length]):
            chances[position] = min(max(claimed + corrections[bisect(CONFIDENCE_EDGES, claimed)], 0.0), 0.999)
        return np.cumprod([1.0, *chances])

    def judge(self, confidence: Sequence[float], hits: Sequence[bool]) -> None:
        """Learn from the leading tokens of a draft whose fate is known. `confidence` is empty if it was not synced."""
        self._tries *= _POSITION_DECAY
        self._hits *= _POSITION_DECAY
        self._tries[: len(hits)] += 1
        self._hits[: len(hits)] += hits
        for claimed, hit in zip(confidence, hits, strict=False):
            index = bisect(CONFIDENCE_EDGES, claimed)
            tries, surplus = self._binned[index]
            self._binned[index] = tries * _BIN_DECAY + 1, surplus * _BIN_DECAY + hit - claimed

    def allow(self, share: float) -> None:
        """Add this share of a round's time to what may be spent on probes."""
        self._allowance += share

    def can_spend(self, cost: float) -> bool:
        return self._allowance >= cost > 0

    def spend(self, cost: float) -> None:
        """Pay for a free drafter's probe. A network's is settled by `charge`."""
        self._allowance -= cost

    def charge(self, accepted: float, cost: float, backlog_cost: float) -> None:
        """Account for a round in which it drafted, by the mean over the sequences that it drafted for."""
        self._balance = min(max(self._balance + accepted - cost, _LEAST_BALANCE), _MOST_BALANCE)
        left = self._allowance - backlog_cost + accepted - cost
        self._allowance = max(left, -_MOST_BALANCE) if self.parked else 0.0  # a probe that gains pays for the next
        self._accepted += _SPEED_SMOOTHING * (accepted - self._accepted)
        self._cost += _SPEED_SMOOTHING * (cost - self._cost)
        if self.parked:
            self.saving *= _SAVING_DECAY
        else:
            self.saving += _SAVING_SMOOTHING * (1 - 1 / self.speed - self.saving)

    def export(self) -> dict[str, Any]:
        curves = [[batch, curve.export()] for batch, curve in self._drafting.items()]
        return {"drafting": curves, "catch_ups": list(self.catch_ups)}

    def load(self, exported: Mapping[str, Any]) -> None:
        self._drafting = {int(batch): Curve(0, self.size).load(samples) for batch, samples in exported["drafting"]}
        for curve in self._drafting.values():
            curve.age()  # so that a drafter which was timed in a busy spell is tried again
        self.catch_ups.extend(map(float, exported["catch_ups"]))
