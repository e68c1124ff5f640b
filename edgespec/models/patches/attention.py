"""Attention for several sequences in one pass, each with a cache of its own, and for exact rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import base
from mlx_lm.models.cache import KVCache

from edgespec.mlx_kernels.exact.plan import Plan
from edgespec.mlx_kernels.exact.stock import Attention, Keys
from edgespec.models.patches import replace_function
from edgespec.models.patches.exact_layers import active_plan


class SharedLayer:
    """One layer's stores of several sequences, seen as one cache whose rows are padded on the right."""

    def __init__(self, stores: Sequence[KVCache], counts: list[int], offsets: mx.array) -> None:
        self._stores, self._counts, self.offset = stores, counts, offsets
        self._width = max(store.offset + count for store, count in zip(stores, counts, strict=True))
        self.padded: tuple[mx.array, ...] = ()

    def make_mask(self, count: int, window_size: int | None = None, return_array: bool = False) -> mx.array:
        distance = (self.offset[:, None] + mx.arange(count))[:, None, :, None] - mx.arange(self._width)
        return (distance >= 0) & (distance < window_size) if window_size else distance >= 0

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        """The result would copy every cache, so `attend` sees to it that most models never evaluate it."""
        self._own = [
            store.update_and_fetch(keys[i : i + 1, :, :count], values[i : i + 1, :, :count])
            for i, (store, count) in enumerate(zip(self._stores, self._counts, strict=True))
        ]
        self.padded = tuple(_stacked(parts, self._width) for parts in zip(*self._own, strict=True))
        return self.padded

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: mx.array | None) -> mx.array:
        """Each sequence attends to its own keys and values, where they lie."""
        results = []
        for i, ((keys, values), count) in enumerate(zip(self._own, self._counts, strict=True)):
            visible = mask if isinstance(mask, _CausalMask) else mask[i : i + 1, :, :count, : keys.shape[2]]
            results.append(_attention(queries[i : i + 1, :, :count], keys, values, None, scale, visible, sinks))
        return _stacked(results, queries.shape[2])


def attend_separately(module: nn.Module) -> None:
    """Make the model's attention use `SharedLayer.attend` whenever it is given such a cache."""
    replace_function(module, base, "scaled_dot_product_attention", _attention)


def attend_by_plan(module: nn.Module) -> None:
    """While a plan is active, the model's masks say which keys each row sees, in place of hiding the others."""
    attend_separately(module)
    replace_function(module, base, "create_attention_mask", _mask)


def _mask(h: mx.array, cache: Any = None, window_size: int | None = None, return_array: bool = False) -> Any:
    if (plan := active_plan.get()) is None or return_array:
        return base.create_attention_mask(h, cache, window_size, return_array)
    if most := getattr(cache, "max_size", None):
        window_size = min(window_size or most, most)
    return _CausalMask(plan, window_size, None if isinstance(cache, SharedLayer) else cache.offset + h.shape[1])


@dataclass(frozen=True)
class _CausalMask:
    """A mask that carries out the attention itself, for one sequence."""

    plan: Plan
    window: int | None
    end: int | None  # the position after the last row; None for several sequences, whose keys all begin at 0

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        if queries.shape[0] > 1:
            raise ValueError("exact attention needs each sequence's own keys")
        attention = Attention(
            heads=queries.shape[1],
            key_heads=keys.shape[1],
            width=queries.shape[3],
            value_width=values.shape[3],
            dtype=mx.result_type(queries, keys, values),
            window=self.window,
            has_sinks=sinks is not None,
        )
        first = 0 if self.end is None else self.end - keys.shape[2]
        return self.plan.attend(attention, queries, Keys(keys, values, first, self.window), scale, sinks)


def _attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: mx.array | None = None
) -> mx.array:
    as_fetched = isinstance(cache, SharedLayer) and [*map(id, cache.padded)] == [id(keys), id(values)]
    is_exact = isinstance(mask, _CausalMask)
    if as_fetched and (is_exact or (isinstance(mask, mx.array) and mask.ndim == 4 and len(mask) == len(queries))):
        return cache.attend(queries, scale, mask, sinks)
    if is_exact:
        return mask.attend(queries, keys, values, scale, sinks)
    return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)


def _stacked(parts: Sequence[mx.array], rows: int) -> mx.array:
    """Arrays of [1, heads, up to `rows`, width] as one."""
    return mx.concatenate(
        [
            mx.pad(part, [(0, 0), (0, 0), (0, rows - part.shape[2]), (0, 0)]) if part.shape[2] < rows else part
            for part in parts
        ]
    )
