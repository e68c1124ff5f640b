"""A rank after the first. It holds one stage and its caches, and carries out rank 0's commands."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import mlx.core as mx
import numpy as np

from edgespec.models.model import Model
from edgespec.models.patches.stage import own_layers
from edgespec.models.protocols import TIDY_EVERY, Arrays, Mark, Rows, StageCache, StageRunner
from edgespec.models.split.frames import Frame
from edgespec.models.split.passes import HIDDEN, are_rows, run_stage
from edgespec.models.split.ring import Ring

Info = dict[str, Any]


class Follower:
    def __init__(self, stage: Model, ring: Ring) -> None:
        self._ring, self._runner = ring, cast(StageRunner, stage.runner)
        self._layers, self._hidden_size = own_layers(stage.module), stage.hidden_size
        self._context = stage.max_context
        self._caches: dict[int, StageCache] = {}
        self._marks: dict[int, Mark] = {}
        self._passes = 0
        self._changes: dict[str, Callable[..., None]] = {
            "new": self._new,
            "mark": self._mark,
            "restore": self._restore,
            "free": self._free,
        }
        self._actions: dict[str, Callable[[Info, Arrays], Arrays]] = {
            "run": self._run,
            "attended": self._attended,
            "export": lambda info, _: self._caches[info["id"]].export(),
            "export_mark": lambda info, _: self._marks[info["id"]].export(),
            "load": self._load,
            "load_mark": self._load_mark,
        }

    def follow(self) -> NoReturn:
        """Until the ring ends, which raises its cause."""
        while True:
            self._carry_out(self._ring.receive())

    def _carry_out(self, command: Frame) -> None:
        info, arrays = command.info, command.arrays
        with self._ring.working():
            for name, *arguments in info["changes"]:
                self._changes[name](*arguments)
            if info.get("rank") in (None, self._ring.rank):
                arrays = self._actions[info["action"]](info, arrays)
            self._ring.send(Frame(info, arrays))

    # Changes

    def _new(self, cache: int, source: int | None) -> None:
        self._caches[cache] = self._runner.new_cache() if source is None else self._caches[source].fork()

    def _mark(self, mark: int, cache: int, brief: bool) -> None:
        self._marks[mark] = self._caches[cache].mark(brief=brief)
        if not brief:
            mx.eval(self._marks[mark].arrays)

    def _restore(self, cache: int, mark: int | None, length: int, rows: int) -> None:
        self._caches[cache].restore(Mark(length) if mark is None else self._marks[mark], rows)

    def _free(self, held: int) -> None:
        self._caches.pop(held, None)
        self._marks.pop(held, None)

    # Actions

    def _run(self, info: Info, arrays: Arrays) -> Arrays:
        batch = self._batch(info["parts"], arrays)
        hands_on = info["returns"] or self._ring.rank < self._ring.size - 1
        made = run_stage(self._runner, self._layers, batch, info["taps"], hands_on=hands_on)
        mx.eval(made, [rows.cache.arrays() for rows in batch if rows.prefill or not hands_on])
        self._passes += 1
        if any(rows.prefill for rows in batch) or self._passes % TIDY_EVERY == 0:
            mx.clear_cache()
        return {name: array for name, array in arrays.items() if name != HIDDEN} | made

    def _batch(self, parts: list[Info], arrays: Arrays) -> list[Rows]:
        hidden, batch, first = arrays[HIDDEN], [], 0
        if not are_rows(hidden, (sum(part["count"] for part in parts), self._hidden_size)):
            self._ring.reject("rows that do not fit the pass")
        for index, part in enumerate(parts):
            cache, count, positions = self._caches[part["id"]], part["count"], arrays.get(f"positions.{index}")
            if part["start"] != cache.length or not 0 < count <= self._context:
                raise ValueError(f"{count} rows from {part['start']} on do not follow the {cache.length} in the cache")
            if positions is not None and positions.shape != (3, count):
                raise ValueError("the positions do not fit the rows")
            own = hidden[first : (first := first + count)] if len(parts) > 1 else hidden
            batch.append(
                Rows(
                    mx.zeros(count, mx.int32),
                    cache,
                    scored=0,
                    embeddings=own if part["picture"] else None,
                    positions=None if positions is None else np.asarray(positions),
                    prefill=part["prefill"],
                    hidden=own,
                )
            )
        return batch

    def _attended(self, info: Info, arrays: Arrays) -> Arrays:
        keys, values = self._caches[info["id"]].attended(info["layer"])
        return {"keys": keys, "values": values}

    def _load(self, info: Info, arrays: Arrays) -> Arrays:
        cache = self._caches[info["id"]]
        with _noting_misfit(info):
            cache.load(arrays, info["length"])
            self._try_pass(cache.fork())
        return {}

    def _load_mark(self, info: Info, arrays: Arrays) -> Arrays:
        mark = self._marks[info["id"]] = Mark(info["length"], arrays)
        fork = self._caches[info["cache"]].fork()
        with _noting_misfit(info):
            fork.restore(mark)
            self._try_pass(fork)
        return {}

    def _try_pass(self, fork: StageCache) -> None:
        """Only the layers can tell whether some arrays fit them. The pass is never evaluated."""
        self._runner.run([Rows(mx.array([0]), fork, 0)])


@contextlib.contextmanager
def _noting_misfit(info: Info) -> Iterator[None]:
    """A file may be damaged, which is no failure of this rank."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        info["misfit"] = str(error)
