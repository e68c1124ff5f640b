"""What rounds and drafts cost on this machine, learnt from the rounds themselves."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median, median_low
from typing import Any

import numpy as np

_SAMPLES = 15
ASSUMED_ROW = 0.08  # before any measurement, a draft row adds this share of a plain round: low, so that it is tried
_LEAST_SLOPE = 0.2  # of the assumed one. Noise can make rows look free, and they never are
_NEARBY = 6  # rounds are compared only with the last few, which ran on an equally busy machine


class Curve:
    """A cost that never falls as a count grows, from noisy samples. Past the last one, it goes on straight."""

    def __init__(self, base: float, slope: float) -> None:
        self._base, self._least_slope = base, slope * _LEAST_SLOPE
        self._assumed = slope  # while there are too few samples
        self._samples: dict[int, deque[float]] = {}
        self._knots: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, count: int) -> float:
        return float(self.at(np.array(count))) if count else self._base  # 0 comes several times in every plain round

    def at(self, counts: np.ndarray) -> np.ndarray:
        if self._knots is None:
            self._knots = self._fit()
        return np.asarray(np.interp(counts, *self._knots))

    @property
    def samples(self) -> int:
        return sum(map(len, self._samples.values()))

    @property
    def reach(self) -> int:
        """The largest count that has been measured."""
        return max((count for count, kept in self._samples.items() if kept), default=0)

    def add(self, count: int, cost: float) -> None:
        self._samples.setdefault(count, deque(maxlen=_SAMPLES)).append(cost)
        self._knots = None

    def age(self) -> None:
        """Drop each count's oldest sample, so that one which looked costly is tried again in the end."""
        self._assumed = max(self._least_slope, 0.9 * self._slope())
        self._samples = {count: deque(list(kept)[1:], _SAMPLES) for count, kept in self._samples.items() if kept}
        self._knots = None

    def export(self) -> list[tuple[int, float]]:
        return [(count, round(cost, 6)) for count, kept in self._samples.items() for cost in kept]

    def load(self, samples: Iterable[Sequence[float]]) -> "Curve":
        for count, cost in samples:
            self.add(int(count), float(cost))
        return self

    def _slope(self) -> float:
        slopes = [(cost - self._base) / count for count, kept in self._samples.items() for cost in kept]
        return max(self._least_slope, median_low(slopes)) if len(slopes) > 1 else self._assumed

    def _fit(self) -> tuple[np.ndarray, np.ndarray]:
        # Each count's samples vote along with the straight line through all of them, so one odd sample (a busy
        # moment, or a first call that compiled a kernel) moves nothing.
        slope = self._slope()
        counts = [0, *sorted(count for count, kept in self._samples.items() if kept)]
        # One of the line's two votes is a little lower, so that a cheap place on a stepped curve is believed sooner.
        line = [(self._base + slope * count, self._base + slope * max(count - 1, 0.85 * count)) for count in counts]
        votes = [median([*self._samples.get(count, ()), *pair]) for count, pair in zip(counts, line, strict=True)]
        costs = np.maximum(votes, self._base)
        costs = (np.maximum.accumulate(costs) + np.minimum.accumulate(costs[::-1])[::-1]) / 2
        costs[0] = self._base
        onward, far = max(slope, (costs[-1] - self._base) / max(1, counts[-1])), 10**6
        return np.array([*counts, counts[-1] + far]), np.append(costs, costs[-1] + far * onward)


def _untimed(batch_bits: int) -> Curve:
    """The larger the batch, the less one more row is assumed to add to it."""
    return Curve(1, ASSUMED_ROW / 2 ** ((batch_bits - 1) / 2))


class RoundCosts:
    """The time of a round by its number of draft rows, as a multiple of the same round with none.

    Machines are noisy and contexts grow, so only ratios between neighbouring rounds are kept.
    """

    def __init__(self) -> None:
        self._curves: dict[tuple[int, int], Curve] = {}
        self._recent: deque[tuple[int, int, float]] = deque(maxlen=_NEARBY)  # sequences, draft rows, seconds
        self.plain_seconds = 0.0  # what a plain round of the present batch takes now; 0 until a round is timed

    def curve(self, sequences: int, context: int) -> Curve:
        """There is one for each doubling of the batch and of the context. A new one starts from its neighbour's."""
        key = sequences.bit_length(), (context // 512).bit_length()
        if key not in self._curves:
            alike = [other for other in self._curves if other[0] == key[0]]
            nearest = min(alike, key=lambda other: abs(other[1] - key[1]), default=None)
            self._curves[key] = _untimed(key[0]).load(self._curves[nearest].export() if nearest else ())
        return self._curves[key]

    def observe(self, sequences: int, context: int, rows: int, seconds: float) -> None:
        curve = self.curve(sequences, context)
        if self._recent and self._recent[-1][0] != sequences:
            self._recent.clear()
        # A count is always priced from a smaller one, so every price leads back to the plain round.
        if smaller := [past / curve(count) for _, count, past in self._recent if count < rows]:
            curve.add(rows, seconds / median(smaller))
        elif self._recent and self._recent[-1][1] > rows:
            _, count, past = self._recent[-1]
            curve.add(count, past / seconds * curve(rows))
        self._recent.append((sequences, rows, seconds))
        self.plain_seconds = median(past / curve(count) for _, count, past in self._recent)

    def age(self) -> None:
        for curve in self._curves.values():
            curve.age()

    def export(self) -> list[Any]:
        return [[*key, curve.export()] for key, curve in self._curves.items()]

    def load(self, exported: Any) -> None:
        self._curves = {(int(a), int(b)): _untimed(int(a)).load(samples) for a, b, samples in exported}
