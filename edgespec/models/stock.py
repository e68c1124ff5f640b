"""Running a model through mlx-lm's own definition of it."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import mlx.core as mx

from edgespec.models.caches import LayeredCache, Layout
from edgespec.models.native import native_ops
from edgespec.models.protocols import Output, Rows
from edgespec.models.stores import FullStore
from edgespec.models.taps import Trunk
from edgespec.notices import notice


class StockRunner:
    """Sequences share a pass if every layer is plain full attention, and take turns otherwise."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._shares = all(type(layer) is FullStore for layer in self.new_cache().layers)

    def new_cache(self) -> LayeredCache:
        return LayeredCache(self._layout)

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = ()) -> Output:
        results = self._together(batch, taps) if self._shares and len(batch) > 1 else None
        if results is None:
            results = [self._call(rows.tokens[None], _layers(rows), taps)[0] for rows in batch]
        logits, features = [], []
        for rows, (scores, hidden) in zip(batch, results, strict=True):
            count = rows.tokens.size
            rows.cache.length += count
            if rows.scored:
                logits.append(scores[count - rows.scored : count])
            if hidden is not None:
                features.append(hidden[:count])
        return Output(mx.concatenate(logits) if logits else None, mx.concatenate(features) if features else None)

    def _together(self, batch: Sequence[Rows], taps: Sequence[int]) -> list[tuple[mx.array, mx.array | None]] | None:
        counts = [rows.tokens.size for rows in batch]
        marks = [rows.cache.mark() for rows in batch]
        tokens = mx.stack([mx.pad(rows.tokens, (0, max(counts) - rows.tokens.size)) for rows in batch])
        offsets = mx.array([mark.length for mark in marks])
        layers = [_Padded(stores, counts, offsets) for stores in zip(*map(_layers, batch), strict=True)]
        try:
            return self._call(tokens, layers, taps)
        except (TypeError, ValueError, AttributeError) as error:
            notice(f"This model cannot run several sequences in one pass ({error}), so they take turns.")
            self._shares = False
            for rows, mark in zip(batch, marks, strict=True):
                rows.cache.restore(mark)
            return None

    def _call(self, tokens: mx.array, layers: list[Any], taps: Sequence[int]) -> list[tuple[mx.array, mx.array | None]]:
        """Each sequence's logits and features."""
        with contextlib.ExitStack() as stack:
            if self._layout.native:
                stack.enter_context(native_ops())
            tapped = stack.enter_context(self._trunk.tapped(taps)) if taps else []
            logits = self._layout.module(tokens, cache=layers)
        features = mx.concatenate(tapped, axis=-1) if taps else None
        return [(logits[i], None if features is None else features[i]) for i in range(tokens.shape[0])]

    @cached_property
    def _trunk(self) -> Trunk:
        return Trunk(self._layout.module)


class _Padded:
    """One layer's stores of several sequences, seen as one cache whose rows are padded on the right."""

    def __init__(self, stores: Sequence[FullStore], counts: list[int], offsets: mx.array) -> None:
        self._stores, self._counts, self.offset = stores, counts, offsets
        self._width = max(store.offset + count for store, count in zip(stores, counts, strict=True))

    def make_mask(self, count: int, window_size: int | None = None, return_array: bool = False) -> mx.array:
        distance = (self.offset[:, None] + mx.arange(count))[:, None, :, None] - mx.arange(self._width)
        return (distance >= 0) & (distance < window_size) if window_size else distance >= 0

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        fetched = [
            store.update_and_fetch(keys[i : i + 1, :, :count], values[i : i + 1, :, :count])
            for i, (store, count) in enumerate(zip(self._stores, self._counts, strict=True))
        ]
        return tuple(mx.concatenate([self._padded(part) for part in parts]) for parts in zip(*fetched, strict=True))

    def _padded(self, part: mx.array) -> mx.array:
        return mx.pad(part, [(0, 0), (0, 0), (0, self._width - part.shape[2]), (0, 0)])


def _layers(rows: Rows) -> list[Any]:
    return cast(LayeredCache, rows.cache).layers
