"""What verify passes and drafts cost on this machine, learnt from the rounds themselves."""

import contextlib
from collections import deque
from collections.abc import Callable
from statistics import median, median_low
from typing import Any

import numpy as np

_SAMPLES = 15  # kept for each count
ASSUMED_ROW = 0.08  # before any measurement, a draft row adds this share of a plain round: low, so that it is tried
_ASSUMED_BATCH = 0.8  # and a row for every sequence adds less than this, or a large batch would never try a draft
_NEARBY = 6  # rounds are compared only with the last few, which ran on an equally busy machine
_SHORT_CONTEXT = 512  # tokens. Contexts under this length share a curve
_ROLLBACK_SMOOTHING = 0.3
_MOST_LONE = 2  # times the straight line. A count priced far above it would never be drawn, and so timed, again
_FAR = 10**5  # more than any real count or cost


class Curve:
    """A cost that never falls as a count grows, from noisy samples. Past the last one, it goes on straight."""

    def __init__(self, base: float, slope: float) -> None:
        self._base, self._assumed_slope = base, slope
        self.samples: dict[int, list[float]] = {}
        self._knots: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, count: int) -> float:
        return float(self.at(np.array(count))) if count else self._base  # 0 comes several times in every plain round

    def at(self, counts: np.ndarray) -> np.ndarray:
        if self._knots is None:
            self._knots = self._fit()
        return np.asarray(np.interp(counts, *self._knots))

    @property
    def reach(self) -> int:
        """The largest count that has been measured."""
        return max(self.samples, default=0)

    def pairs(self) -> list[tuple[int, float]]:
        return [(count, round(cost, 6)) for count, kept in self.samples.items() for cost in kept]

    def add(self, count: int, cost: float) -> None:
        self.samples[count] = [*self.samples.get(count, ()), cost][-_SAMPLES:]
        self._knots = None

    def age(self) -> None:
        """Drop the older half of each count's samples, so that a count which looked costly is tried again."""
        self.samples = {count: kept[len(kept) // 2 :] for count, kept in self.samples.items() if len(kept) > 1}
        self._knots = None

    def _fit(self) -> tuple[np.ndarray, np.ndarray]:
        slopes = [(cost - self._base) / count for count, cost in self.pairs()]
        slope = max(0.0, median_low(slopes)) if len(slopes) > 1 else self._assumed_slope
        # The straight line through all the samples counts as one more at each count. That damps an odd sample (a busy
        # moment, or a first call that compiled a kernel), and still lets two samples show a step in the curve.
        counts, measured = np.arange(self.reach + 1), [0, *sorted(self.samples)]
        line = self._base + slope * counts
        medians = [median([*self.samples.get(count, ()), line[count]]) for count in measured]
        for index, count in enumerate(measured):
            if len(slopes) > 1 and len(self.samples.get(count, ())) == 1:
                medians[index] = min(medians[index], _MOST_LONE * line[count])
        costs = np.minimum(line, np.interp(counts, measured, medians))  # low between samples, so a step is found
        costs[measured] = medians
        # Where the costs fall, meet halfway. The running maximum alone lets one slow sample price all longer drafts.
        lowest_onward = np.maximum(self._base, np.minimum.accumulate(costs[::-1])[::-1])
        rising = (np.maximum.accumulate(costs) + lowest_onward) / 2
        return np.append(counts, self.reach + _FAR), np.append(rising, rising[-1] + _FAR * slope)


class Curves:
    """A curve for each doubling of the batch size and of the context. Index it by the batch size."""

    def __init__(self, untimed: Callable[[int], Curve]) -> None:
        self._untimed = untimed  # makes a curve with no samples, from the bit length of the batch size
        self.context = 0  # the mean length of the round's sequences, where the cost depends on it
        self._curves: dict[tuple[int, int], Curve] = {}

    def __getitem__(self, batch: int) -> Curve:
        key = batch.bit_length(), (self.context // _SHORT_CONTEXT).bit_length()
        if key not in self._curves:
            alike = [other for other in self._curves if other[0] == key[0]]
            nearest = min(alike, key=lambda other: abs(other[1] - key[1]), default=key)
            self._curves[key] = self._untimed(key[0])
            self._curves[key].samples = dict(self._curves[nearest].samples)
        return self._curves[key]

    def export(self) -> list[Any]:
        return [[*key, curve.pairs()] for key, curve in self._curves.items()]

    def load(self, stored: Any, key: str) -> None:
        with contextlib.suppress(TypeError, ValueError, LookupError, OverflowError):  # nothing usable is stored
            for batch, context, pairs in (entry for entry in stored[key] if entry[2]):
                curve = self._curves[int(batch), int(context)] = self._untimed(int(batch))
                for count, cost in pairs:
                    if 1 <= count < _FAR and 0 < cost < _FAR:
                        curve.add(int(count), float(cost))


class VerifyCosts(Curves):
    """The time of a round by its number of draft rows, as a multiple of the same round with none.

    Machines are noisy and contexts grow, so only ratios between neighbouring rounds are kept.
    """

    def __init__(self) -> None:
        super().__init__(lambda bits: Curve(1, min(ASSUMED_ROW, _ASSUMED_BATCH * 0.5**bits)))
        self._batch = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_NEARBY)  # draft rows and seconds, at that batch size
        self.plain_seconds = 0.0  # what a plain round of that batch takes now; 0 until a round is timed
        self.rollback = 0.0  # the tokens that a rejection costs, as when recurrent layers run the kept rows again

    def observe(self, batch: int, rows: int, seconds: float) -> None:
        curve = self[batch]
        if batch != self._batch:
            self._batch = batch
            self._recent.clear()
        # A count is always priced from a smaller one, so every price leads back to the plain round.
        if smaller := [past / curve(count) for count, past in self._recent if count < rows]:
            curve.add(rows, seconds / median(smaller))
        elif self._recent and self._recent[-1][0] > rows:
            count, past = self._recent[-1]
            curve.add(count, past / seconds * curve(rows))
        self._recent.append((rows, seconds))
        self.plain_seconds = median(past / curve(count) for count, past in self._recent)

    def observe_rollback(self, seconds: float) -> None:
        self.rollback += _ROLLBACK_SMOOTHING * (self.in_tokens(seconds) - self.rollback)

    def in_tokens(self, seconds: float) -> float:
        """The tokens that plain decoding gives the whole batch in this time, or 0 until a round is timed."""
        return seconds * self._batch / self.plain_seconds if self.plain_seconds else 0.0
