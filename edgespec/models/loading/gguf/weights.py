"""Filling one of mlx-lm's modules from a GGUF file."""

import errno
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import cast

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten

from edgespec.errors import ModelError
from edgespec.models.loading.gguf.architectures import architecture_of
from edgespec.models.loading.gguf.folder import Description
from edgespec.models.loading.gguf.header import read_header
from edgespec.models.loading.gguf.plan import FLOATS, Scheme
from edgespec.models.loading.gguf.tensors import float_chunks, quantized_chunks
from edgespec.models.protocols import Arrays
from edgespec.storage import cache_folder, disk_trouble

_QUANTIZED = ("weight", "scales", "biases")
_SAFETENSORS_TYPES = {getattr(mx, dtype): name for name, dtype in FLOATS.items()}  # which GGUF names the same


class GgufWeights:
    """The weights of the file that a folder describes, for a module that has the form of its plan."""

    def __init__(self, description: Description, module: nn.Module) -> None:
        description.require_unchanged()
        header = read_header(description.file, vocabulary=False)
        self._description = description
        self._tensors = {
            path: (source, header.tensors[source.tensor]) for path, source in architecture_of(header).parameters.items()
        }
        self._placeholders: dict[str, mx.array] = dict(tree_flatten(module.parameters()))
        factors = {f"{path}.{name}" for path in description.plan.schemes for name in _QUANTIZED[1:]}
        if unmatched := sorted((self._placeholders.keys() - factors) ^ self._tensors.keys()):
            raise ModelError(f"{description.file} does not fit mlx-lm's definition of its family, at {unmatched[0]}.")
        for source, tensor in self._tensors.values():
            # Some programs give a file its full size before they download it. Every layer has norms, and none is zero.
            if source.tensor.endswith("norm.weight") and not any(tensor.read()):
                raise ModelError(f"{tensor.file} is unfinished: {source.tensor} is still empty. Finish its download.")

    def read(self, path: str, expected: Arrays) -> dict[str, mx.array]:
        """A layer's arrays."""
        prefix, found = f"{path}." if path else "", {}
        if "scales" in expected:
            scheme, dtype = Scheme(*self._description.plan.schemes[path]), getattr(mx, self._description.plan.dtype)
            chunks = quantized_chunks(*self._tensors[f"{prefix}weight"], dtype, scheme)
            found = dict(zip(_QUANTIZED, _joined(chunks), strict=False))
        for name in expected.keys() - found.keys():
            floats = float_chunks(*self._tensors[prefix + name], expected[name].dtype)
            (found[name],) = _joined([chunk] for chunk in floats)
        self._description.require_unchanged()
        return {name: array.reshape(expected[name].shape) for name, array in found.items()}

    def lazy_floats(self, report: Callable[[int, int], None]) -> dict[str, mx.array]:
        """Every parameter of a float file, to be read on use, so that a quantizer need hold only a layer or two.

        MLX reads lazily only from its own formats, so they are copied to a safetensors file. That has no name by then,
        and goes when the last of them has been read, however the process ends.
        """
        total, done = sum(array.nbytes for array in self._placeholders.values()), 0
        folder = cache_folder()
        if not folder.is_dir() or disk_trouble(folder):
            folder = Path(tempfile.gettempdir())  # second, since it may be held in memory
        try:
            if shutil.disk_usage(folder).free < total:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                file = (path := Path(scratch, "floats.safetensors")).open("wb", buffering=0)
                file.truncate(file.write(_safetensors_header(self._placeholders)) + total)
                arrays = mx.load(str(path))
            with io.BufferedWriter(file) as stream:
                for name, like in self._placeholders.items():
                    for chunk in float_chunks(*self._tensors[name], like.dtype):
                        stream.write(np.asarray(chunk.flatten().view(mx.uint8)).data)
                    report(done := done + like.nbytes, total)
        except OSError as error:
            raise ModelError(
                f"Quantizing {self._description.file} needs {total / 1e9:.1f} GB in {folder} for a while "
                f"({error.strerror}). Make room, or get a file that is already quantized."
            ) from error
        self._description.require_unchanged()
        return cast(dict[str, mx.array], arrays)


def _joined(chunks: Iterable[Sequence[mx.array]]) -> list[mx.array]:
    """Each chunk is evaluated as it comes, which frees its floats."""
    evaluated = []
    for chunk in chunks:
        mx.eval(chunk)
        evaluated.append(chunk)
    return [mx.concatenate(list(parts)) for parts in zip(*evaluated, strict=True)]


def _safetensors_header(arrays: Arrays) -> bytes:
    """The `safetensors` library writes a file only from arrays that are all in memory."""
    entries, end = {}, 0
    for name, array in arrays.items():
        offsets = [end, end := end + array.nbytes]
        entries[name] = {"dtype": _SAFETENSORS_TYPES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text
