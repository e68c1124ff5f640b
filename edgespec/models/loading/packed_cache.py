"""Quantized weights kept as the native kernels read them, so that a start maps the file and copies nothing."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from typing import BinaryIO

import mlx.core as mx
import numpy as np

from edgespec.mlx_kernels.backend import native
from edgespec.models.loading.weights_cache import KeptWeights
from edgespec.models.protocols import Arrays

# Raised whenever the same quantized weights would be packed differently.
LAYOUT = 1


class PackedWeights(KeptWeights):
    """Each array fills whole cache lines, and one more holds its seal. The model says what comes in what order."""

    suffix = f"packed{LAYOUT}"

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self._lines: mx.array | None = None
        self._next = 0

    def map(self) -> bool:
        """Whether the file can be used where it lies. Otherwise `read` copies the whole of it into memory."""
        self._lines, self._next = None, 0
        with contextlib.suppress(OSError, ValueError), self._path.open("rb") as file:
            self._lines = native().map_file(file.fileno())
        return self._lines is not None

    def read(self, layer: str, expected: Arrays) -> dict[str, mx.array]:
        """Layers must be asked for in the order in which they were written."""
        lines, found, seals = self._opened(), {}, {}
        for name, like in sorted(expected.items()):
            start, end = self._next, self._next + -(-like.nbytes // native().LINE)
            array = lines[start:end].flatten()[: like.nbytes].view(like.dtype).reshape(like.shape)
            found[name], seals[name], self._next = array, np.asarray(lines)[end : end + 1].tobytes(), end + 1
        if seals != _seals(layer, found):
            raise ValueError(f"{layer} is damaged.")
        return found

    def _opened(self) -> mx.array:
        if self._lines is None:
            self._note_use()
            if not self.map():
                with self._path.open("rb") as file:
                    self._lines = native().read_file(file.fileno())
        assert self._lines is not None
        return self._lines

    def _save(self, file: BinaryIO, layers: Mapping[str, Arrays]) -> None:
        for layer, arrays in layers.items():
            seals = _seals(layer, arrays)
            for name, array in sorted(arrays.items()):
                file.write(np.asarray(array.view(mx.uint8)).data)
                file.write(bytes(-array.nbytes % native().LINE) + seals[name])
        # What was written stays cached in small pages, and what is read afresh can come in huge ones.
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _seals(layer: str, arrays: Arrays) -> dict[str, bytes]:
    """For each array, a line that depends on its place in the model, its form and its content. It evaluates them."""
    sums = {name: native().checksum(array) for name, array in arrays.items()}
    mx.eval(sums, dict(arrays))
    facts = {name: (layer, name, array.shape, str(array.dtype), sums[name].item()) for name, array in arrays.items()}
    return {name: hashlib.sha512(repr(each).encode()).digest() for name, each in facts.items()}
