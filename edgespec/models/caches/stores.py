"""What one layer keeps between passes, in forms that can go back. Each stands in for one of mlx-lm's caches."""

import copy
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import ArraysCache, KVCache, QuantizedKVCache

from edgespec.mlx_kernels.backend import native
from edgespec.models.patches.native_ops import decoded
from edgespec.models.protocols import LIVE_STATES, ROUND_ROWS, UNDOABLE_ROWS, Arrays, prompt_step

_UNCOPIED = 2**14  # bytes around a slice, up to which `mx.contiguous` makes no copy


def flattened(tree: Any) -> dict[str, Any]:
    return dict(tree_flatten(tree))


class Size(NamedTuple):
    """What a store holds, in bytes."""

    row: int = 0  # for each position
    state: int = 0  # what each pass replaces whole
    growth: int = 0  # of the state, for each position
    pass_row: int = 0  # for each row of the latest pass, if that was no longer than a round
    mark: int = 0  # in a full mark


class Store(Protocol):
    trimmable: bool  # can return to any length with nothing saved
    keeps_rows: bool  # can keep the first rows of the latest pass and drop the rest

    @property
    def handle(self) -> Any:
        """The object that mlx-lm's layer is given."""

    def measure(self, length: int) -> Size:
        """Its size, from the shapes that a short pass up to `length` has left."""

    def bytes_for(self, size: Size, length: int, rows: int, shared: bool) -> int:
        """The most that passes from `length` up to `rows` add. If its arrays are `shared`, none of them is freed."""

    def save(self, brief: bool) -> Arrays:
        """What `restore` will need to return to the present length."""

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        """Return to `length`, where `saved` was taken, plus `rows` rows of the latest pass."""

    def arrays(self) -> list[mx.array]: ...

    def export(self) -> Arrays: ...

    def load(self, arrays: Arrays, length: int) -> None: ...


class _Attention:
    """Keys and values by position, as [1, heads, capacity, width] or packed triples. Going back copies nothing."""

    trimmable = keeps_rows = True
    keys: Any
    values: Any
    offset: int

    @property
    def handle(self) -> Any:
        return self

    @property
    def capacity(self) -> int:
        return 0 if self.keys is None else (self.keys if isinstance(self.keys, mx.array) else self.keys[0]).shape[2]

    def measure(self, length: int) -> Size:
        return Size(row=sum(array.nbytes for array in self.arrays()) // max(1, self.capacity))

    def bytes_for(self, size: Size, length: int, rows: int, shared: bool) -> int:
        capacity = self.capacity
        grown = capacity if rows <= capacity else rows + KVCache.step - 1
        return size.row * (grown if shared else grown - capacity)

    def attended(self) -> tuple[mx.array, ...]:
        """The keys and values that the last row saw."""
        return tuple(self.handle.keys_and_values())

    def save(self, brief: bool) -> Arrays:
        return {}

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        self.offset = min(self.offset, length + rows)

    def arrays(self) -> list[mx.array]:
        return list(self._named().values())

    def export(self) -> Arrays:
        return {name: array[:, :, : self.offset] for name, array in self._named().items() if self.offset}

    def load(self, arrays: Arrays, length: int) -> None:
        if arrays:
            self._fill(arrays, length)
            self.offset = length

    def _named(self) -> dict[str, mx.array]:
        return {} if self.keys is None else flattened({"keys": self.keys, "values": self.values})

    def _fill(self, arrays: Arrays, rows: int) -> None:
        if any(array.ndim != 4 or array.shape[2] != rows for array in arrays.values()):
            raise ValueError(f"expected keys and values for {rows} positions")
        # New handles, since writing into an array changes the handle that it is written through.
        self.keys, self.values = (
            copy.copy(arrays[name]) if name in arrays else tuple(copy.copy(arrays[f"{name}.{i}"]) for i in range(3))
            for name in ("keys", "values")
        )


class FullStore(_Attention, KVCache):
    """Full attention."""


class QuantizedStore(_Attention, QuantizedKVCache):
    """Full attention in 4 or 8 bits, which mlx-lm's attention reads as it is."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        check_quantizable(keys, values)
        self.group_size = 32 if keys.shape[-1] % 64 or values.shape[-1] % 64 else 64
        return super().update_and_fetch(keys, values)

    def attended(self) -> tuple[mx.array, ...]:
        return tuple(
            mx.dequantize(words, scales, biases, words.shape[-1] * 32 // self.bits // scales.shape[-1], self.bits)
            for words, scales, biases in self.keys_and_values()
        )


def check_quantizable(keys: mx.array, values: mx.array) -> None:
    for width in (keys.shape[-1], values.shape[-1]):
        if width % 32:
            raise ValueError(f"its heads are {width} wide, which is not a multiple of 32")


class UnpackingStore(_Attention):
    """A `QuantizedStore` that hands out floats, for attention that cannot read it as it is."""

    def __init__(self, bits: int) -> None:
        self._packed = QuantizedStore(bits=bits)

    keys = property(lambda self: self._packed.keys, lambda self, value: setattr(self._packed, "keys", value))
    values = property(lambda self: self._packed.values, lambda self, value: setattr(self._packed, "values", value))
    offset = property(lambda self: self._packed.offset, lambda self, value: setattr(self._packed, "offset", value))

    def make_mask(self, *args: Any, **options: Any) -> Any:
        return self._packed.make_mask(*args, **options)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self._packed.update_and_fetch(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, ...]:
        return self._packed.attended()


class CodedStore(FullStore):
    """Full attention in native codes. It hands out floats that native attention never needs to work out."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self._code_bits = bits  # mlx-lm takes a cache with `bits` for one of its own
        self._dtype = mx.float32

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        check_quantizable(keys, values)
        self._dtype = keys.dtype
        super().update_and_fetch(*(native().encode(rows, self._code_bits) for rows in (keys, values)))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, ...]:
        return tuple(decoded(codes, self._code_bits, self._dtype) for codes in super().keys_and_values())


class WindowStore(_Attention):
    """Sliding-window attention. Rows stay in time order, so a row's sums never depend on where a ring has got to."""

    trimmable = False
    _SPARE = 2  # old rows that an export holds beyond the window
    _GROWTH = 256

    def __init__(self, size: int) -> None:
        self.max_size = size
        self.keys = self.values = None
        self.offset = self._start = 0  # _start is the position of the first row held
        self._count = 1  # rows in the latest pass
        self._in_mark = False  # its arrays are those of the mark that it went back to

    def measure(self, length: int) -> Size:
        row = super().measure(length).row
        return Size(row=row, mark=row * (self.max_size + self._SPARE))

    def bytes_for(self, size: Size, length: int, rows: int, shared: bool) -> int:
        capacity = grown = self.capacity
        if rows - self._start > capacity:
            in_use = min(rows, self.max_size + UNDOABLE_ROWS + min(rows - length, prompt_step()))
            grown = max(capacity, in_use + self._GROWTH)
        return size.row * (grown if shared or self._in_mark else grown - capacity)

    def attended(self) -> tuple[mx.array, ...]:
        return self._latest(self.max_size)

    def make_mask(
        self, count: int, window_size: int | None = None, return_array: bool = False
    ) -> mx.array | str | None:
        # PLaMo 3 asks for one more than its cache holds, which only a draft's rows could be given.
        window, past = min(window_size or self.max_size, self.max_size), min(self.offset, self.max_size - 1)
        if past + count > window or (return_array and count > 1):
            return create_causal_mask(count, past, window_size=window)
        return "causal" if count > 1 else None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        count = keys.shape[2]
        if self.offset - self._start + count > self.capacity:
            kept = self._kept(UNDOABLE_ROWS)
            room = [mx.zeros((*new.shape[:2], count + self._GROWTH, new.shape[3]), new.dtype) for new in (keys, values)]
            grown = [mx.concatenate(list(parts), axis=2) for parts in zip(kept.values(), room, strict=False)]
            self.keys, self.values = grown or room
            self._start = self.offset - (kept["keys"].shape[2] if kept else 0)
        at = self.offset - self._start
        self.keys[:, :, at : at + count] = keys
        self.values[:, :, at : at + count] = values
        self.offset += count
        self._count, self._in_mark = count, False
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """All that the rows of the latest pass can see, for the layers that share this cache too."""
        return self._latest(self.max_size - 1 + self._count)

    def save(self, brief: bool) -> Arrays:
        # A copy, since a slice would keep the whole buffer alive.
        return {} if brief else {name: mx.contiguous(rows) for name, rows in self.export().items()}

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        if saved and not rows:
            self.load(saved, length)
            self._in_mark = True
        self.offset = min(self.offset, length + rows)
        self._start = min(self._start, self.offset)

    def export(self) -> Arrays:
        return self._kept(self._SPARE)

    def load(self, arrays: Arrays, length: int) -> None:
        if length:
            rows = arrays["keys"].shape[2]
            if not min(length, self.max_size - 1) <= rows <= length:
                raise ValueError(f"a window of {rows} rows does not fit {length} positions")
            self._fill(arrays, rows)
            self.offset, self._start = length, length - rows

    def _kept(self, spare: int) -> Arrays:
        latest = self._latest(self.max_size + spare) if self.offset > self._start else ()
        return dict(zip(("keys", "values"), latest, strict=False))

    def _latest(self, rows: int) -> tuple[mx.array, mx.array]:
        end = self.offset - self._start
        span = slice(max(0, end - rows), end)
        return self.keys[:, :, span], self.values[:, :, span]


class SnapshotStore:
    """Any cache at all, saved whole. Arrays are values in MLX, so that copies no data."""

    trimmable = keeps_rows = False

    def __init__(self, empty: Any) -> None:
        self.handle = empty
        self.grows = not isinstance(empty, ArraysCache)
        self._empty = copy.deepcopy(vars(empty))

    def measure(self, length: int) -> Size:
        """A cache of an unknown kind is taken to grow in proportion to its length."""
        state = sum(array.nbytes for array in self.arrays())
        # A convolution's [1, rows, channels] state may be a slice, which keeps the whole pass's rows alive.
        tails = sum(array.nbytes // max(1, array.shape[1]) for array in self.arrays() if array.ndim == 3)
        compacted = state + min(ROUND_ROWS * tails, _UNCOPIED)
        if self.keeps_rows:
            return Size(state=state, pass_row=LIVE_STATES * tails, mark=compacted)
        return Size(state=compacted, growth=state // length if self.grows else 0, mark=compacted)

    def bytes_for(self, size: Size, length: int, rows: int, shared: bool) -> int:
        freed = 0 if shared or not length else size.growth * length if self.grows else size.state
        return LIVE_STATES * (size.state + size.growth * rows) + size.pass_row * min(rows - length, ROUND_ROWS) - freed

    def compact(self) -> None:
        """Copy the arrays that are slices, so that the rest of the pass is freed."""
        fields = vars(self.handle)
        fields |= tree_map(lambda leaf: mx.contiguous(leaf) if isinstance(leaf, mx.array) else leaf, fields)

    def save(self, brief: bool) -> Arrays:
        if not brief:
            self.compact()
        return self.export()

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        self.load(saved, length)

    def arrays(self) -> list[mx.array]:
        return [leaf for leaf in flattened(vars(self.handle)).values() if isinstance(leaf, mx.array)]

    def export(self) -> Arrays:
        leaves = flattened(vars(self.handle)).items()
        counters = {f"{path}#": mx.array(leaf) for path, leaf in leaves if type(leaf) is int}
        return counters | {path: copy.copy(leaf) for path, leaf in leaves if isinstance(leaf, mx.array)}

    def load(self, arrays: Arrays, length: int) -> None:
        fields = copy.deepcopy(self._empty)
        for path, array in arrays.items():
            field, _, index = path.removesuffix("#").partition(".")
            holder, key = (fields[field], int(index)) if index else (fields, field)
            holder[key] = array.item() if path.endswith("#") else copy.copy(array)
        vars(self.handle).update(fields)
