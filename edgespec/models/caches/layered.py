"""The cache of an mlx-lm model: one store for each of the caches that the model asks for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, make_prompt_cache

from edgespec.models.backends import Backend
from edgespec.models.caches.coded import CodedStore
from edgespec.models.caches.recurrent import RecurrentStore
from edgespec.models.caches.stores import (
    FullStore,
    QuantizedStore,
    SnapshotStore,
    Store,
    UnpackingStore,
    WindowStore,
    unpacked,
)
from edgespec.models.protocols import Arrays, Mark


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one model's caches are made."""

    module: nn.Module
    kv_bits: int | None = None
    unpacks: bool = True  # attention is given floats, and not the quantized cache itself
    backend: Backend
    recorded: bool  # its recurrent layers record their inputs

    def store_for(self, original: Any) -> Store:
        make = _STORES.get(type(original))
        return (make and make(self, original)) or SnapshotStore(original)

    def _full_attention(self, original: KVCache) -> Store:
        if self.kv_bits is None:
            return FullStore()
        if self.backend.native:
            return CodedStore(self.kv_bits)
        return UnpackingStore(self.kv_bits) if self.unpacks else QuantizedStore(bits=self.kv_bits)


_STORES: dict[type, Callable[[Layout, Any], Store | None]] = {
    KVCache: Layout._full_attention,
    RotatingKVCache: lambda layout, original: None if original.keep else WindowStore(original.max_size),
    ArraysCache: lambda layout, original: RecurrentStore(len(original.cache)) if layout.recorded else None,
}


class LayeredCache:
    """`layers` is what the model is called with. The methods are those of `Cache`."""

    def __init__(self, layout: Layout) -> None:
        self.length = 0
        self.stores: list[Store] = []
        self._layout = layout
        self.layers = [self._adopt(original) for original in make_prompt_cache(layout.module)]
        self.trimmable = all(store.trimmable for store in self.stores)

    def mark(self, *, brief: bool = False) -> Mark:
        return Mark(self.length, {} if self.trimmable else _joined([store.save(brief) for store in self.stores]))

    def restore(self, mark: Mark, rows: int = 0) -> None:
        rows = rows if all(store.keeps_rows for store in self.stores) else 0
        for store, saved in self._each(mark.arrays):
            store.restore(saved, mark.length, rows)
        self.length = mark.length + rows

    def fork(self) -> "LayeredCache":
        fork = LayeredCache(self._layout)
        fork.load(self.export(), self.length)
        return fork

    def attended(self, layer: int) -> tuple[mx.array, mx.array]:
        store = self.layers[layer]
        keys, values = store.keys_and_values()
        if isinstance(store, QuantizedStore):
            return unpacked(keys, store.bits), unpacked(values, store.bits)
        if isinstance(store, WindowStore):
            return keys[:, :, -store.max_size :], values[:, :, -store.max_size :]
        return keys, values

    def arrays(self) -> list[mx.array]:
        return [array for store in self.stores for array in store.arrays()]

    def export(self) -> Arrays:
        return _joined([store.export() for store in self.stores])

    def load(self, arrays: Arrays, length: int) -> None:
        if length and not arrays:
            raise ValueError("the cache holds no arrays")
        for store, own in self._each(arrays):
            store.load(own, length)
        self.length = length

    def _adopt(self, original: Any) -> Any:
        if original is None:
            return None
        if isinstance(original, CacheList):
            return CacheList(*map(self._adopt, original.caches))
        self.stores.append(self._layout.store_for(original))
        return self.stores[-1].handle

    def _each(self, arrays: Arrays) -> Iterator[tuple[Store, Arrays]]:
        parts: dict[str, dict[str, mx.array]] = {str(index): {} for index in range(len(self.stores))}
        for path, array in arrays.items():
            index, _, name = path.partition(".")
            parts[index][name] = array
        return zip(self.stores, parts.values(), strict=True)


def _joined(parts: list[Arrays]) -> Arrays:
    return {f"{index}.{name}": array for index, part in enumerate(parts) for name, array in part.items()}
