"""Weights kept on disk, so that a model is quantized or converted once. They can be deleted at any time."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from functools import cached_property
from typing import BinaryIO, cast

import mlx.core as mx
import numpy as np

from edgespec.models.machine import total_memory
from edgespec.models.protocols import Arrays
from edgespec.notices import notice
from edgespec.storage import cache_folder, replacing

# In bytes. Beyond the cap, the models used longest ago go first. Those that can be loaded together fit under it.
CAP = max(20 << 30, total_memory())
SPARE_DISK = 1 << 30


class KeptWeights:
    """One model's safetensors file, whose metadata holds a checksum for each array."""

    suffix = "safetensors"

    def __init__(self, key: str) -> None:
        self.path = cache_folder() / "weights" / f"{key}.{self.suffix}"

    def exists(self) -> bool:
        return os.access(self.path, os.R_OK)

    def read_ahead(self) -> None:
        """Start whatever part of reading can go on in the background."""

    def read(self, layer: str, expected: Arrays) -> dict[str, mx.array]:
        """A layer's arrays, once. Raises ValueError, KeyError or MLX's errors unless they are whole and as expected."""
        arrays, checksums = self._content
        found = {name: arrays.pop(f"{layer}.{name}") for name in expected}
        for name, array in found.items():
            fits = (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype)
            if not fits or _checksum(array) != checksums[f"{layer}.{name}"]:
                raise ValueError(f"{layer}.{name} is damaged.")
        return found

    def write(self, layers: Mapping[str, Arrays]) -> None:
        try:
            self._make_room(sum(array.nbytes for arrays in layers.values() for array in arrays.values()))
            with replacing(self.path) as file:
                self._save(file, layers)
        except (OSError, RuntimeError) as error:
            notice(f"The quantized weights were not kept ({error}), so the next start will make them again.")

    def _save(self, file: BinaryIO, layers: Mapping[str, Arrays]) -> None:
        arrays = {f"{layer}.{name}": array for layer, parts in layers.items() for name, array in parts.items()}
        mx.save_safetensors(file, arrays, {name: _checksum(array) for name, array in arrays.items()})

    @cached_property
    def _content(self) -> tuple[dict[str, mx.array], dict[str, str]]:
        self._note_use()
        return cast(tuple, mx.load(str(self.path), return_metadata=True))

    def _note_use(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def _make_room(self, size: int) -> None:
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        self.path.unlink(missing_ok=True)
        total = size
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True):
            total += path.stat().st_size
            if total > CAP:
                path.unlink()
        if shutil.disk_usage(folder).free < size + SPARE_DISK:
            raise OSError("the disk is nearly full")


def _checksum(array: mx.array) -> str:
    """A plain sum catches flipped bits and lost stretches, at a small part of a hash's cost in start-up time."""
    words = array if array.dtype == mx.uint32 else array.view(mx.uint8)
    mx.eval(words)  # here, where a failure to read is an ordinary exception
    return str(np.asarray(words).sum(dtype=np.uint32))
