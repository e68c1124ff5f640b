"""A reply's speed round by round, from the engine's own counts and clock."""

from collections import deque
from dataclasses import dataclass
from itertools import zip_longest

from edgespec import Chunk, Stats

_SMOOTHING = 8  # rounds; accepted tokens arrive in bursts
_KEPT = 200  # rounds


@dataclass(frozen=True)
class Point:
    seconds: float
    rate: float  # tokens a second
    acceptance: float | None  # None while nothing is drafted
    draft_length: float


class Trace:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=_KEPT)
        self.latest = Chunk()
        self._recent: deque[Chunk] = deque(maxlen=_SMOOTHING + 1)

    def add(self, chunk: Chunk) -> None:
        self.latest = chunk
        if chunk.token is None or (self._recent and chunk.seconds <= self._recent[-1].seconds):
            return
        self._recent.append(chunk)
        if len(self._recent) > 1:
            now, before, first = chunk.stats, self._recent[-2].stats, self._recent[0]
            drafted = now.drafted - first.stats.drafted
            point = Point(
                seconds=chunk.seconds,
                rate=(now.generated_tokens - first.stats.generated_tokens) / (chunk.seconds - first.seconds),
                acceptance=(now.accepted - first.stats.accepted) / drafted if drafted else None,
                draft_length=now.drafted - before.drafted,
            )
            self.points.append(point)


def mean_draft_length(stats: Stats) -> float:
    rounds = sum(drafter.rounds for name, drafter in stats.drafters.items() if name != "target")
    return stats.drafted / rounds if rounds else 0.0


def level_points(stats: Stats) -> list[Point]:
    """A saved reply has only its averages."""
    averages = stats.decode_tps, stats.acceptance if stats.drafted else None, mean_draft_length(stats)
    return [Point(seconds, *averages) for seconds in (0, 1)] if stats.decode_tps else []


def acceptance_by_position(stats: Stats) -> list[float]:
    """For each position of a draft, the share of the tokens proposed there that were accepted."""
    drafters = stats.drafters.values()
    drafted = map(sum, zip_longest(*(drafter.drafted_by_position for drafter in drafters), fillvalue=0))
    accepted = map(sum, zip_longest(*(drafter.accepted_by_position for drafter in drafters), fillvalue=0))
    return [kept / proposed for proposed, kept in zip_longest(drafted, accepted, fillvalue=0) if proposed]


def tokens_by_source(stats: Stats) -> dict[str, int]:
    drafted = {name: drafter.accepted for name, drafter in stats.drafters.items() if name != "target"}
    return drafted | {"target": stats.generated_tokens - stats.accepted}
