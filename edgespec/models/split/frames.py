"""What one rank sends to the next, as arrays: a header, a JSON text, and the arrays that the text lists."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import mlx.core as mx
import numpy as np

from edgespec.models.machine import total_memory
from edgespec.models.protocols import Arrays

Receive = Callable[[tuple[int, ...], mx.Dtype], mx.array]

_MAGIC = int.from_bytes(b"edgespec", "little")
_MOST_TEXT = 2**24  # bytes
_MOST_AXES = 8
_FLOATS = (mx.float16, mx.bfloat16, mx.float32)
_INTEGERS = (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
_DTYPES = {str(dtype): dtype for dtype in (*_FLOATS, *_INTEGERS, mx.bool_)}


class Kind(IntEnum):
    MESSAGE = 0
    HEARTBEAT = 1
    END = 2  # the last that a rank sends


@dataclass(frozen=True)
class Frame:
    info: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    kind: Kind = Kind.MESSAGE
    sent: float = field(default_factory=time.monotonic)  # by its sender's clock


def encode(frame: Frame) -> list[mx.array]:
    """The arrays to send, in order."""
    listed = [(name, str(array.dtype), array.shape) for name, array in frame.arrays.items()]
    text = json.dumps([frame.info, listed]).encode() if frame.info or listed else b""
    header = np.array([_MAGIC, frame.kind, len(text), int(frame.sent * 1e6)], np.int64)
    arrays = [mx.array(header), mx.array(np.frombuffer(text, np.uint8)), *frame.arrays.values()]
    return [array for array in arrays if array.size]


def decode(receive: Receive) -> Frame:
    """Receive one frame. Raises ValueError, before it allocates anything, if a size is not to be believed."""
    magic, kind, length, sent = np.asarray(receive((4,), mx.int64)).tolist()
    if magic != _MAGIC or kind not in list(Kind) or not 0 <= length <= _MOST_TEXT:
        raise ValueError("its header is not edgespec's")
    try:
        info, listed = json.loads(np.asarray(receive((length,), mx.uint8)).tobytes()) if length else ({}, [])
        forms = {name: (tuple(shape), _DTYPES[dtype]) for name, dtype, shape in listed}
        if not isinstance(info, dict) or len(forms) < len(listed) or not all(type(name) is str for name in forms):
            raise TypeError
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError("its list of arrays is malformed") from error
    if not all(_is_possible(shape) for shape, _ in forms.values()):
        raise ValueError("an array has an impossible shape")
    if forms and sum(math.prod(shape) * dtype.size for shape, dtype in forms.values()) > total_memory():
        raise ValueError("its arrays are larger than this machine's memory")
    return Frame(info, {name: receive(*form) for name, form in forms.items()}, Kind(kind), sent / 1e6)


def _is_possible(shape: tuple[Any, ...]) -> bool:
    return len(shape) <= _MOST_AXES and all(type(size) is int and 0 <= size < 2**31 for size in shape)
