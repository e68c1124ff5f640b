"""A quantized cache for the families that run on the native kernels, but not in the fused step."""

import mlx.core as mx

from edgespec.mlx_kernels.backend import native
from edgespec.models.caches.stores import FullStore, check_quantizable
from edgespec.models.runners.native import decoded


class CodedStore(FullStore):
    """It holds rows of codes, and hands out floats that native attention never needs to work out."""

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
