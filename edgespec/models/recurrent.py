"""Rolling back gated-delta and short-convolution layers by replaying only their recurrence.

During a short pass each such layer records what fed its state. Keeping the first rows of that pass is then a slice of
the convolution's input and one more call of the delta rule; no projection runs again.
"""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import ArraysCache

from edgespec import limits
from edgespec.models.protocols import Arrays
from edgespec.models.stores import SnapshotStore

# mlx-lm's class for such a layer: the name of its convolution
_MIXERS = {
    "mlx_lm.models.qwen3_5.GatedDeltaNet": "conv1d",
    "mlx_lm.models.qwen3_next.Qwen3NextGatedDeltaNet": "conv1d",
    "mlx_lm.models.lfm2.ShortConv": "conv",
    "mlx_lm.models.lfm2_moe.ShortConv": "conv",
}
_PER_ROW = 5  # the delta rule's leading arguments, q, k, v, a and b, have one row per token


@dataclass
class _Tape:
    convolved: mx.array | None = None  # [1, kernel - 1 + rows, channels]: the old tail, then the new rows
    delta: tuple[tuple[Any, ...], dict[str, Any]] | None = None


_recording: ContextVar[_Tape | None] = ContextVar("recording", default=None)


class _TapedCache(ArraysCache):
    __slots__ = ("tape",)  # a slot, so that a snapshot of the fields leaves it out
    tape: _Tape


class RecurrentStore(SnapshotStore):
    keeps_rows = True

    def __init__(self, slots: int) -> None:
        super().__init__(_TapedCache(slots))

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        if not rows:
            self.load(saved, length)
            return
        tape = self.handle.tape
        self.handle[0] = mx.contiguous(tape.convolved[:, rows : rows + self.handle[0].shape[1]])
        if tape.delta:
            arguments, options = tape.delta
            kept = [argument[:, :rows] for argument in arguments[:_PER_ROW]]
            self.handle[1] = gated_delta.gated_delta_update(*kept, *arguments[_PER_ROW:], **options)[1]


def record_recurrences(module: nn.Module) -> bool:
    """Make the layers that can be replayed record their inputs, and say whether the model has any."""
    found = False
    for layer in module.modules():
        kind: Any = type(layer)
        if convolution := _MIXERS.get(f"{kind.__module__}.{kind.__name__}"):
            layer.__class__ = _recording_mixer(kind)
            layer[convolution].__class__ = _recording_convolution(layer[convolution].__class__)
            if "gated_delta_update" in (names := vars(sys.modules[kind.__module__])):
                names["gated_delta_update"] = _recording_delta_rule
            found = True
    return found


@cache
def _recording_mixer(kind: Any) -> type:
    def call(self: nn.Module, x: mx.array, mask: mx.array | None = None, cache: Any = None) -> Any:
        tape = None
        if isinstance(cache, _TapedCache):
            cache.tape = _Tape()
            tape = cache.tape if x.shape[1] <= limits.DRAFT_TOKENS + 1 else None
        before = _recording.set(tape)
        try:
            return kind.__call__(self, x, mask, cache)
        finally:
            _recording.reset(before)

    return type(kind.__name__, (kind,), {"__call__": call})


@cache
def _recording_convolution(kind: Any) -> type:
    def call(self: nn.Module, x: mx.array) -> Any:
        if tape := _recording.get():
            tape.convolved = x
        return kind.__call__(self, x)

    return type(kind.__name__, (kind,), {"__call__": call})


def _recording_delta_rule(*arguments: Any, **options: Any) -> Any:
    if tape := _recording.get():
        tape.delta = arguments, options
    return gated_delta.gated_delta_update(*arguments, **options)
