"""How one drafter has been doing lately: what its drafts cost, and how likely they are to be accepted."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np

from edgespec.session.pacing.costs import Curve, Curves

CONFIDENCE_EDGES = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98)
_PRIOR_ACCEPTANCE = 0.7
_PRIOR_WEIGHT = 6.0  # how many observations that is worth, and so is a drafter's own confidence
_DECAY = 0.98  # of what was observed, at each new observation
_SPEED_SMOOTHING = 0.1
_SAVING_SMOOTHING = 0.03
_SAVING_DECAY = 0.7  # for each probe that leaves it disabled
_MOST_BALANCE = 4.0  # the most that a draft model can lose before it is disabled
_PROBE_SHARE = 0.012  # of the time, spent on finding out whether an unused drafter would pay again
_SAVING_SHARE = 0.5  # of the time that a disabled one saved lately, so that one poor stretch does not end its use


class History:
    """Costs are in tokens, for one sequence: 1 is the time that plain decoding takes for a token."""

    def __init__(self, size: float) -> None:
        self.size = size  # its weights over the target's, which is the cost of a draft token until one is timed
        self.drafting = Curves(lambda _: Curve(0, size))  # the cost of a draft, by the tokens drawn
        self.has_confidence_head = False
        self.allowance = 0.0  # what may be spent on a probe or a backlog
        self._balance = 1.5  # tokens accepted lately, less their cost
        self._accepted, self._cost = 1.0, 0.3  # of a typical round; hopeful, so that it is tried
        self._saving = 0.0  # the share of the time that it has saved over the longer run
        self._tries = self._hits = 0.0
        self._binned = [(0.0, 0.0)] * (len(CONFIDENCE_EDGES) + 1)  # tries, and hits beyond the confidence

    @property
    def disabled(self) -> bool:
        return self._balance < 0

    @property
    def speed(self) -> float:
        """Its recent speed, as a multiple of plain decoding's; at least 1."""
        return max(1.0, (1 + self._accepted) / (1 + self._cost))

    @property
    def probe_share(self) -> float:
        return _PROBE_SHARE + (_SAVING_SHARE * self._saving if self.disabled else 0.0)

    @property
    def acceptance(self) -> float:
        """The chance that a token is accepted if those before it are."""
        return (self._hits + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT) / (self._tries + _PRIOR_WEIGHT)

    def survival(self, confidence: Sequence[float]) -> np.ndarray:
        """Item n is the chance that the first n tokens of a draft with this confidence are all accepted."""
        corrections = [surplus / (tries + _PRIOR_WEIGHT) for tries, surplus in self._binned]
        chances = [claimed + corrections[bisect(CONFIDENCE_EDGES, claimed)] for claimed in confidence]
        return np.cumprod([1.0, *(min(max(chance, 0.0), 0.999) for chance in chances)])

    def observe(self, confidence: Sequence[float], hits: Sequence[bool]) -> None:
        """Learn from the leading tokens of a draft whose fate is known. `confidence` is empty if it was not synced."""
        self._tries = self._tries * _DECAY + len(hits)
        self._hits = self._hits * _DECAY + sum(hits)
        for claimed, hit in zip(confidence, hits, strict=False):
            index = bisect(CONFIDENCE_EDGES, claimed)
            tries, surplus = self._binned[index]
            self._binned[index] = tries * _DECAY + 1, surplus * _DECAY + hit - claimed

    def charge(self, accepted: float, cost: float) -> None:
        """Account for a round in which it drafted, by the mean over the sequences that it drafted for."""
        self._balance = min(max(self._balance, 0.0) + accepted - cost, _MOST_BALANCE)
        self.allowance = max(self.allowance + accepted - cost, -_MOST_BALANCE) if self.disabled else 0.0
        self._accepted += _SPEED_SMOOTHING * (accepted - self._accepted)
        self._cost += _SPEED_SMOOTHING * (cost - self._cost)
        if self.disabled:
            self._saving *= _SAVING_DECAY
        else:
            self._saving += _SAVING_SMOOTHING * (1 - 1 / self.speed - self._saving)
