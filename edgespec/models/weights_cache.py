"""Quantized weights kept on disk, so that a model is quantized once. They can be deleted at any time."""

import contextlib
import shutil
from collections.abc import Mapping
from typing import cast

import mlx.core as mx
import numpy as np

from edgespec.models.protocols import Arrays
from edgespec.notices import notice
from edgespec.storage import cache_folder, replacing

# In bytes. Beyond the cap, the models used longest ago go first.
CAP = 20 << 30
SPARE_DISK = 1 << 30


class KeptWeights:
    """One model's safetensors file, whose metadata holds a checksum for each array."""

    def __init__(self, key: str) -> None:
        self._path = cache_folder() / "weights" / f"{key}.safetensors"
        self._arrays: dict[str, mx.array] = {}
        self._checksums: dict[str, str] = {}
        self._usable = self._path.is_file()
        if self._usable:
            with contextlib.suppress(OSError):
                self._path.touch()
            try:
                self._arrays, self._checksums = cast(tuple, mx.load(str(self._path), return_metadata=True))
            except (OSError, ValueError, RuntimeError):
                self._give_up()

    def read(self, layer: str, expected: Arrays) -> dict[str, mx.array] | None:
        """A layer's arrays, evaluated, if they are whole and shaped like those expected."""
        if not self._usable:
            return None
        with contextlib.suppress(KeyError, OSError, RuntimeError):
            found = {name: self._arrays.pop(f"{layer}.{name}") for name in expected}
            if all(
                (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype)
                and _checksum(array) == self._checksums[f"{layer}.{name}"]
                for name, array in found.items()
            ):
                return found
        self._give_up()
        return None

    def write(self, layers: Mapping[str, Arrays]) -> None:
        arrays = {f"{layer}.{name}": array for layer, parts in layers.items() for name, array in parts.items()}
        try:
            self._make_room(sum(array.nbytes for array in arrays.values()))
            with replacing(self._path) as file:
                mx.save_safetensors(file, arrays, {name: _checksum(array) for name, array in arrays.items()})
        except (OSError, RuntimeError) as error:
            notice(f"The quantized weights were not kept ({error}), so the next start will quantize them again.")

    def _give_up(self) -> None:
        notice("The quantized weights kept on disk were damaged, so they are being made again.")
        self._usable, self._arrays = False, {}

    def _make_room(self, size: int) -> None:
        if size > CAP:
            raise OSError(f"they exceed the {CAP >> 30} GiB set aside for them")
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        total = size
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True):
            total += path.stat().st_size
            if total > CAP:
                path.unlink()
        if shutil.disk_usage(folder).free < size + SPARE_DISK:
            raise OSError("the disk is nearly full")


def _checksum(array: mx.array) -> str:
    """A plain sum catches flipped bits and lost stretches, at a small part of a hash's cost in start-up time."""
    return str(np.asarray(array if array.dtype == mx.uint32 else array.view(mx.uint8)).sum(dtype=np.uint32))
