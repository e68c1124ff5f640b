"""Reading a GGUF file's tensors as MLX's arrays, a few rows at a time."""

import math
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from gguf import quants

from edgespec.errors import ModelError
from edgespec.mlx_kernels import rounding
from edgespec.models.loading.gguf import codes
from edgespec.models.loading.gguf.architectures import Source
from edgespec.models.loading.gguf.header import Tensor
from edgespec.models.loading.gguf.plan import BLOCK, FLOATS, Scheme, keeps_codes

CHUNK = 1 << 20  # weights; the most that are unpacked at once, unless one row has more


def float_chunks(source: Source, tensor: Tensor, dtype: mx.Dtype) -> Iterator[mx.array]:
    """A parameter's rows in order, with those of a stack's matrices one after another."""
    if source.undo:
        values = _values(np.frombuffer(tensor.read(), np.uint8), tensor).reshape(tensor.shape)
        yield _narrowed(source.apply(values), dtype, tensor)
        return
    is_stored_so = tensor.type.name in FLOATS and getattr(mx, FLOATS[tensor.type.name]) == dtype
    for rows in _stored_rows(source, tensor):
        if is_stored_so:  # NumPy has no bfloat16, so the bits travel as integers
            yield mx.array(_reordered(rows.view(f"u{dtype.size}"), source.columns)).view(dtype)
        else:
            yield _narrowed(_reordered(_values(rows, tensor), source.columns), dtype, tensor)


def quantized_chunks(source: Source, tensor: Tensor, dtype: mx.Dtype, scheme: Scheme) -> Iterator[list[mx.array]]:
    """The codes, the scales and any biases of a matrix's rows, in order."""
    if not keeps_codes(source, tensor):
        for values in float_chunks(source, tensor, dtype):
            yield rounding.quantize(values, scheme.group_size, scheme.bits)
        return
    order = None if source.columns is None else source.columns[::BLOCK] // BLOCK
    for rows in _stored_rows(source, tensor):
        with np.errstate(all="ignore"):  # a damaged scale is refused below
            unpacked, *factors = (
                _reordered(part, order) for part in codes.groups_of(rows, tensor.type) if part is not None
            )
        arrays = [mx.array(each) if scheme.mode == "mxfp4" else _narrowed(each, dtype, tensor) for each in factors]
        yield [mx.array(codes.packed(unpacked, scheme.bits)), *arrays]


def _stored_rows(source: Source, tensor: Tensor) -> Iterator[np.ndarray]:
    """Runs of [rows, stored bytes], in the parameter's order."""
    *stack, height, width = (1, *tensor.shape)
    wanted = np.arange(height) if source.rows is None else source.rows
    step = max(1, CHUNK // width)
    for matrix in range(math.prod(stack)):
        for start in range(0, len(wanted), step):
            rows = wanted[start : start + step] + matrix * height
            first, count = int(rows.min()), int(np.ptp(rows)) + 1
            data = np.frombuffer(tensor.read(first, count), np.uint8).reshape(count, -1)
            yield data if source.rows is None else data[rows - first]


def _reordered(array: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    return array if columns is None else array.take(columns, axis=1)


def _values(rows: np.ndarray, tensor: Tensor) -> np.ndarray:
    with np.errstate(all="ignore"):  # a damaged number is refused by `_narrowed`
        return quants.dequantize(rows, tensor.type)


def _narrowed(values: np.ndarray, dtype: mx.Dtype, tensor: Tensor) -> mx.array:
    if not float(abs(values).max()) <= mx.finfo(dtype).max:
        raise ModelError(f"{tensor.file} is damaged: it holds numbers that no weight can be. Download it again.")
    return mx.array(np.ascontiguousarray(values, np.float32)).astype(dtype)
