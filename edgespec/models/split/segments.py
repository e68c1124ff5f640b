"""Where each stage's arrays lie in the export of a whole model's cache, so that a saved state knows of no split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import digits

import mlx.core as mx

from edgespec.models.protocols import Arrays, Segment


@dataclass
class _Joined:
    """A segment of the whole cache."""

    name: str
    is_full: bool
    size: int = 0
    parts: dict[int, tuple[str, slice]] = field(default_factory=dict)  # by rank: its name there, and its place here


class SegmentMap:
    def __init__(self, stages: Sequence[Sequence[Segment]]) -> None:
        whole: dict[object, _Joined] = {}
        counts = defaultdict[str, int](int)
        for rank, segments in enumerate(stages):
            for segment in segments:
                key, stem = segment.kind or (rank, segment.name), segment.name.rstrip(digits)
                if key not in whole:  # a cache numbers its segments in order, and omits a 0 that follows a word
                    whole[key] = _Joined(f"{stem}{counts[stem] or ''}" or "0", segment.is_full)
                    counts[stem] += 1
                joined = whole[key]
                joined.parts[rank] = segment.name, slice(joined.size, joined.size + segment.size)
                joined.size += segment.size
        self._whole = {joined.name: joined for joined in whole.values()}
        self._names = {(rank, own): each.name for each in whole.values() for rank, (own, _) in each.parts.items()}

    @property
    def full_names(self) -> list[str]:
        """Of the segments that hold full attention's rows."""
        return [name for name, joined in self._whole.items() if joined.is_full]

    def join(self, stages: Sequence[Arrays]) -> Arrays:
        parts = defaultdict(list)
        for rank, arrays in enumerate(stages):
            for path, array in arrays.items():
                name, dot, rest = path.partition(".")
                parts[self._names[rank, name] + dot + rest].append(array)
        return {path: each[0] if len(each) == 1 else mx.concatenate(each) for path, each in parts.items()}

    def share(self, arrays: Arrays, rank: int) -> Arrays:
        """One rank's part. Raises ValueError or KeyError if the arrays are not this model's."""
        own = {}
        for path, array in arrays.items():
            name, dot, rest = path.partition(".")
            joined = self._whole[name]
            if len(joined.parts) > 1 and array.shape[:1] != (joined.size,):
                raise ValueError(f"{path} does not fit the model.")
            if part := joined.parts.get(rank):
                own[part[0] + dot + rest] = array if len(joined.parts) == 1 else _copied(array[part[1]])
        return own


def _copied(part: mx.array) -> mx.array:
    """A slice would keep every rank's share alive here."""
    return mx.concatenate([part, part[:0]])
