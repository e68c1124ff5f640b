"""A sequence's cache over all the ranks: rank 0's own part, and the id under which the others hold theirs."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx

from edgespec.errors import MemoryLimitError
from edgespec.models import memory
from edgespec.models.machine import usable_memory
from edgespec.models.protocols import Arrays, Mark, StageCache
from edgespec.models.split.commands import Commands
from edgespec.models.split.segments import SegmentMap

_COPIES = 2  # the ranks' parts, and the arrays that join them


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """What rank 0 knows of all the stages."""

    commands: Commands
    layers: list[range]
    segments: SegmentMap
    trimmable: bool
    keeps_rows: bool
    cache_ratio: float  # the most that all the ranks' caches hold, for each byte of rank 0's

    @property
    def others(self) -> range:
        return range(1, len(self.layers))

    def make_room_for_all(self, own_bytes: int) -> bool:
        """Whether rank 0 can hold every rank's part of a cache for a while, if its own takes so much."""
        weights, needed = memory.weight_bytes(), int(_COPIES * self.cache_ratio * own_bytes)
        room = memory.cache_room(usable_memory(), weights)
        return needed <= room and memory.make_room(weights + room, lambda: needed)  # nothing is evicted in vain

    def joined(self, own: Arrays, action: str, held_as: int) -> Arrays:
        """Rank 0's arrays with those of the others, who are asked in turn so that none holds another's for long."""
        if not self.make_room_for_all(sum(array.nbytes for array in own.values())):
            raise MemoryLimitError("Rank 0 has no room for all the ranks' caches.")
        theirs = [self.commands.ask(action, rank=rank, id=held_as).arrays for rank in self.others]
        return self.segments.join([own, *theirs])


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitMark(Mark):
    """`arrays` are rank 0's."""

    ranks: Ranks
    id: int

    def __post_init__(self) -> None:
        _free_with(self, self.ranks.commands, self.id)

    def export(self) -> Arrays:
        return self.ranks.joined(self.arrays, "export_mark", self.id)


class SplitCache:
    """The methods are those of `Cache`. Prices are rank 0's, and its budget is lowered to what the others can match."""

    def __init__(self, ranks: Ranks, own: StageCache, source: int | None = None) -> None:
        self.own, self.id, self.trimmable = own, ranks.commands.new_id(), ranks.trimmable
        self._ranks, self._commands = ranks, ranks.commands
        self._commands.change("new", self.id, source)
        _free_with(self, self._commands, self.id)

    @property
    def length(self) -> int:
        return self.own.length

    @property
    def mark_bytes(self) -> int:
        return self.own.mark_bytes

    def bytes_for(self, rows: int) -> int:
        return self.own.bytes_for(rows)

    def mark(self, *, brief: bool = False) -> Mark:
        if self.trimmable:
            return Mark(self.length)
        mark = self._new_mark(self.own.mark(brief=brief))
        self._commands.change("mark", mark.id, self.id, brief)
        return mark

    def restore(self, mark: Mark, rows: int = 0) -> None:
        if not (self.trimmable or isinstance(mark, SplitMark)):
            mark = self._shared_out(mark)
        self.own.restore(mark, rows if self._ranks.keeps_rows else 0)
        held_as = mark.id if isinstance(mark, SplitMark) else None
        self._commands.change("restore", self.id, held_as, mark.length, rows if self._ranks.keeps_rows else 0)

    def fork(self) -> Self:
        return type(self)(self._ranks, self.own.fork(), self.id)

    def attended(self, layer: int) -> tuple[mx.array, mx.array]:
        rank = next(rank for rank, layers in enumerate(self._ranks.layers) if layer in layers)
        if not rank:
            return self.own.attended(layer)
        arrays = self._commands.ask("attended", rank=rank, id=self.id, layer=layer).arrays
        shapes = {arrays[name].shape[:-1] if name in arrays else () for name in ("keys", "values")}
        if len(shapes) > 1 or len(shape := shapes.pop()) != 3 or not 0 < shape[2] <= self.length:
            self._commands.ring.reject("keys and values that do not fit the cache")
        return arrays["keys"], arrays["values"]

    def arrays(self) -> list[mx.array]:
        return self.own.arrays()

    def export(self) -> Arrays:
        return self._ranks.joined(self.own.export(), "export", self.id)

    def full_rows(self, arrays: Mapping[str, Any], held: range, wanted: range) -> dict[str, Any]:
        return self.own.segment_rows(self._ranks.segments.full_names, arrays, held, wanted)

    def load(self, arrays: Arrays, length: int) -> None:
        self.own.load(self._ranks.segments.share(arrays, 0), length)
        self._give_others("load", arrays, id=self.id, length=length)

    def _new_mark(self, own: Mark) -> SplitMark:
        return SplitMark(own.length, own.arrays, ranks=self._ranks, id=self._commands.new_id())

    def _shared_out(self, loaded: Mark) -> SplitMark:
        """A mark from a file has the arrays of every rank. Each tries its part on a fork, so all go back or none."""
        mark = self._new_mark(Mark(loaded.length, self._ranks.segments.share(loaded.arrays, 0)))
        self.own.fork().restore(mark)
        self._give_others("load_mark", loaded.arrays, id=mark.id, length=mark.length, cache=self.id)
        return mark

    def _give_others(self, action: str, arrays: Arrays, **info: int) -> None:
        for rank in self._ranks.others:
            reply = self._commands.ask(action, self._ranks.segments.share(arrays, rank), rank=rank, **info)
            if "misfit" in reply.info:
                raise ValueError(reply.info["misfit"])


def _free_with(holder: object, commands: Commands, held_as: int) -> None:
    weakref.finalize(holder, commands.change, "free", held_as).atexit = False
