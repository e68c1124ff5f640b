"""Reads the tensors of a `pytorch_model.bin` without PyTorch, and without running anything that the file names."""

import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from edgespec.errors import ModelError
from edgespec.models.machine import usable_memory
from edgespec.models.memory import make_room

STORAGES = {
    "FloatStorage": mx.float32,
    "HalfStorage": mx.float16,
    "BFloat16Storage": mx.bfloat16,
    "LongStorage": mx.int64,
    "IntStorage": mx.int32,
    "ByteStorage": mx.uint8,
    "BoolStorage": mx.bool_,
}


def read_torch_file(path: Path) -> dict[str, mx.array]:
    make_room(usable_memory(), lambda: path.stat().st_size)  # unlike safetensors, it is read at once
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
                raise ValueError("it is compressed")
            tensors = dict(_Unpickler(archive).load())
        if not all(isinstance(key, str) and isinstance(value, mx.array) for key, value in tensors.items()):
            raise ValueError("it holds more than named tensors")
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(f"Cannot read {path}: {error}. Download it again, or save it as safetensors.") from error
    return tensors


class _Unpickler(pickle.Unpickler):
    """Answers the few names that a state dict uses with functions of our own, and refuses every other name."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.root = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self.root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _view(*arguments[:4])  # the rest concern training
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in STORAGES:
                return name
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and code in a model file is never run")

    def persistent_load(self, reference: Any) -> tuple[bytes, mx.Dtype]:
        _, storage, key, *_ = reference
        return self.archive.read(f"{self.root}/data/{key}"), STORAGES[storage]


def _view(storage: tuple[bytes, mx.Dtype], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> mx.array:
    data, dtype = storage
    size = dtype.size
    if math.prod(shape) * size > len(data):
        raise ValueError("a tensor is larger than its data")
    # NumPy checks that the view stays inside the data. It has no bfloat16, so the bits travel as integers.
    bits = np.ndarray(shape, f"<u{size}", data, offset * size, [stride * size for stride in strides])
    return mx.array(bits.copy()).view(dtype)
