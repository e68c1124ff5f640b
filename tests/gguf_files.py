"""Writing tiny GGUF files."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Stored(NamedTuple):
    """A tensor as its type's bytes, [..., bytes in a row]."""

    data: np.ndarray
    type: gguf.GGMLQuantizationType

    @property
    def values(self):
        return gguf.quants.dequantize(self.data, self.type)


def quantized(values, type_name):
    """Only for the types that `gguf` can make: floats, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, MXFP4, TQ1_0 and TQ2_0."""
    kind = gguf.GGMLQuantizationType[type_name]
    return Stored(gguf.quants.quantize(np.asarray(values, np.float32), kind).view(np.uint8), kind)


def random_blocks(shape, type_name, seed=0):
    """A tensor of any type, from random bytes. Only blocks whose values are of a weight's size are taken."""
    kind = gguf.GGMLQuantizationType[type_name]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    candidates = random.integers(0, 256, (2048, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(gguf.quants.dequantize(candidates, kind)).max(-1)
    sound = candidates[(largest > 0.05) & (largest < 0.5)]
    return Stored(random.choice(sound, np.prod(shape) // block).reshape(*shape[:-1], -1), kind)


def write_gguf(path, architecture, metadata=(), tensors=(), *, tensors_per_part=0):
    """Returns the file, or the first part. A tensor is an array or `Stored`; a value's type follows from Python's."""
    file = gguf.GGUFWriter(Path(path), architecture, split_max_tensors=tensors_per_part)
    for key, value in dict(metadata).items():
        is_count = type(value) is int and 0 <= value < 2**32
        file.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        if isinstance(tensor, Stored):
            file.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        else:
            file.add_tensor(name, np.ascontiguousarray(tensor))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return file.format_shard_names(Path(path))[0]
