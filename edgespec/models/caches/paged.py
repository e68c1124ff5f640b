"""The cache of the fused step: pages of keys and values, and one state for all the recurrent layers.

A pass writes the pages in place, which MLX cannot see. So each pass waits for `written`, the end of the pass before
it, and a page that a fork or an export also holds is copied before it is written.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Self

import mlx.core as mx

from edgespec.models.protocols import LIVE_STATES, ROUND_ROWS, UNDOABLE_ROWS, Arrays, Mark, Segment, prompt_step

PAGE = 64  # positions, as in the native extension
_PADDING = 64  # bytes that the extension adds to each array, to align it


class Pages:
    """The pages of one pool of layers, each [layers, 2, key heads, positions, row]. A window drops its oldest.

    Rows are float16, float32 for a float32 model, or bytes if they are quantized. Exported pages are numbered from the
    start of the sequence, and the last is cut to length.
    """

    def __init__(self, pool: Any, name: str) -> None:
        self._pool, self._name = pool, name
        self.window: int = pool.window
        page = pool.new_page()
        self.page_bytes: int = page.nbytes + _PADDING
        self.segment = Segment(name, not self.window, f"pages of {page.shape[1:]} in {self.window}", page.shape[0])
        self.held: list[mx.array] = []
        self._first = 0  # the number of the first page held
        self._shared = 0  # pages with a lower number than this are not ours to write

    def for_pass(self, length: int, count: int, written: mx.array) -> list[mx.array]:
        """The pages of a pass that appends `count` rows. Those that it writes are ours alone."""
        number, filled = divmod(length, PAGE)
        if number < self._shared:
            self.held[-1] = self._pool.new_page(mx.depends(self.held[-1], written), filled)
            self._shared = number
        if (first := self._first_needed(length - UNDOABLE_ROWS)) > self._first:
            self.held, self._first = self.held[first - self._first :], first
        missing = _pages_in(length + count) - self._first - len(self.held)
        return self.held + [self._pool.new_page() for _ in range(missing)]

    def bytes_for(self, length: int, rows: int) -> int:
        """What passes from `length` up to `rows` add. A window frees the unshared pages that it leaves."""
        end = self._first + len(self.held)
        added = _pages_in(rows) - end + (length // PAGE < self._shared)
        if self.window:
            most_held = _pages_in(self.window + UNDOABLE_ROWS + min(rows - length, prompt_step())) + 1
            added = min(added, most_held - (end - max(self._first, self._shared)))
        return max(0, added) * self.page_bytes

    def reaches(self, length: int) -> bool:
        """Whether it can be cut to this length, and still hold a whole window."""
        return self._first <= self._first_needed(length)

    def cut(self, length: int) -> None:
        del self.held[_pages_in(length) - self._first :]
        self._shared = min(self._shared, _pages_in(length))

    def fork(self) -> Self:
        self._shared = self._first + len(self.held)
        fork = copy.copy(self)
        fork.held = self.held.copy()
        return fork

    def export(self, length: int, written: mx.array) -> dict[str, mx.array]:
        self._shared = _pages_in(length)
        arrays = {}
        for number in range(self._first_needed(length), _pages_in(length)):
            page, filled = mx.depends(self.held[number - self._first], written), length - number * PAGE
            arrays[f"{self._name}.{number}"] = page if filled >= PAGE else page[:, :, :, :filled]
        return arrays

    def load(self, arrays: Arrays, length: int) -> None:
        first, pages = self._first_needed(length), []
        for number in range(first, _pages_in(length)):
            page, filled = arrays[f"{self._name}.{number}"], min(PAGE, length - number * PAGE)
            if not self._pool.fits(page, filled):
                raise ValueError(f"Page {number} of the cache does not fit the model.")
            pages.append(mx.contiguous(page) if filled == PAGE else self._pool.new_page(page, filled))
        self.held, self._first, self._shared = pages, first, length // PAGE

    def _first_needed(self, length: int) -> int:
        return max(0, length - self.window) // PAGE if self.window else 0


class PagedCache:
    """The methods are those of `StageCache`. A state is never changed: each pass makes a new one."""

    keeps_rows = True

    def __init__(self, model: Any) -> None:
        self.length = 0
        self.state = mx.zeros(model.state_size) if model.state_size else None
        self.tape: mx.array | None = None  # [rows, width]: what the latest pass fed the recurrent layers
        self.tape_row_bytes = 0  # which only a pass tells
        self.written = mx.array(True)
        self._model = model
        self._pages = [Pages(pool, f"page{index or ''}") for index, pool in enumerate(model.pools)]
        self._state_bytes = 0 if self.state is None else self.state.nbytes + _PADDING
        windows = [(_pages_in(pages.window) + 1) * pages.page_bytes for pages in self._pages if pages.window]
        self.mark_bytes = self._state_bytes + sum(windows)
        self.trimmable = not self.mark_bytes

    @property
    def segments(self) -> list[Segment]:
        state = [] if self.state is None else [Segment("state", False, "state", self.state.size)]
        return [*state, *(pages.segment for pages in self._pages)]

    def bytes_for(self, rows: int) -> int:
        if rows <= self.length:
            return 0
        states = LIVE_STATES - (self.length > 0)
        recurrent = states * self._state_bytes + min(rows - self.length, ROUND_ROWS) * self.tape_row_bytes
        return recurrent + sum(pages.bytes_for(self.length, rows) for pages in self._pages)

    def pages_for(self, count: int) -> list[list[mx.array]]:
        return [pages.for_pass(self.length, count, self.written) for pages in self._pages]

    def advance(
        self, count: int, held: list[list[mx.array]], written: mx.array, state: mx.array | None, tape: mx.array | None
    ) -> None:
        self.length, self.written, self.state, self.tape = self.length + count, written, state, tape
        for pages, own in zip(self._pages, held, strict=True):
            pages.held = own

    def mark(self, *, brief: bool = False) -> Mark:
        windows = [] if brief else [pages for pages in self._pages if pages.window]
        return Mark(self.length, self._exported(windows))

    def restore(self, mark: Mark, rows: int = 0) -> None:
        if mark.length + rows >= self.length:
            return
        if self.state is not None:
            rows = 0 if self.tape is None else rows
            state = mark.arrays["state"]
            self.state = self._model.replay(state, self.tape, rows) if rows else state
        self.length = mark.length + rows
        for pages in self._pages:
            if pages.reaches(self.length):
                pages.cut(self.length)
            else:
                pages.load(mark.arrays, self.length)

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._pages, fork.tape = [pages.fork() for pages in self._pages], None
        return fork

    def attended(self, layer: int) -> tuple[mx.array, mx.array]:
        held = self._pages[self._model.pool_of(layer)].held
        return tuple(self._model.attended(layer, held, self.written, self.length))

    def arrays(self) -> list[mx.array]:
        recurrent = [array for array in (self.state, self.tape) if array is not None]
        return [*(page for pages in self._pages for page in pages.held), *recurrent, self.written]

    def export(self) -> Arrays:
        return self._exported(self._pages)

    def full_rows(self, arrays: Mapping[str, Any], held: range, wanted: range) -> dict[str, Any]:
        return self.segment_rows([each.name for each in self.segments if each.is_full], arrays, held, wanted)

    def segment_rows(
        self, names: Sequence[str], arrays: Mapping[str, Any], held: range, wanted: range
    ) -> dict[str, Any]:
        parts = {}
        for name, number in product(names, range(wanted.start // PAGE, _pages_in(wanted.stop))):
            path, first, end = f"{name}.{number}", max(number * PAGE, held.start), min(wanted.stop, (number + 1) * PAGE)
            parts[path] = arrays[path][:, :, :, max(wanted.start - first, 0) : end - first]
        return parts

    def load(self, arrays: Arrays, length: int) -> None:
        if self.state is not None:
            if (arrays["state"].shape, arrays["state"].dtype) != (self.state.shape, self.state.dtype):
                raise ValueError("The recurrent state does not fit the model.")
            self.state = arrays["state"]
        for pages in self._pages:
            pages.load(arrays, length)
        self.length = length

    def _exported(self, pools: Sequence[Pages]) -> Arrays:
        arrays = {} if self.state is None else {"state": self.state}
        for pages in pools:
            arrays |= pages.export(self.length, self.written)
        return arrays


def _pages_in(length: int) -> int:
    return -(-length // PAGE)
