"""Rolling back gated-delta, state-space and short-convolution layers by replaying only their recurrence.

During a short pass each such layer records what fed its state. Keeping the first rows of that pass is then a slice of
the convolution's input and one more call of the update rule; no projection runs again.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm
from mlx_lm.models.cache import ArraysCache

from edgespec.models.caches.rows import ROUND_ROWS
from edgespec.models.caches.stores import Size, SnapshotStore
from edgespec.models.protocols import Arrays

# mlx-lm's class for such a layer: the name of its convolution
_MIXERS = {
    "mlx_lm.models.qwen3_5.GatedDeltaNet": "conv1d",
    "mlx_lm.models.qwen3_next.Qwen3NextGatedDeltaNet": "conv1d",
    "mlx_lm.models.lfm2.ShortConv": "conv",
    "mlx_lm.models.lfm2_moe.ShortConv": "conv",
    "mlx_lm.models.falcon_h1.FalconH1Mixer": "conv1d",
    "mlx_lm.models.granitemoehybrid.GraniteMoeHybridMamba2Mixer": "conv1d",
    "mlx_lm.models.nemotron_h.NemotronHMamba2Mixer": "conv1d",
}
# An update rule: the places of those of its arguments that have one row per token
_RULES: dict[Callable[..., Any], tuple[int, ...]] = {
    gated_delta.gated_delta_update: (0, 1, 2, 3, 4),
    ssm.ssm_update: (0, 2, 3, 5),
}


@dataclass
class _Tape:
    convolved: mx.array | None = None  # [1, kernel - 1 + rows, channels]: the old tail, then the new rows
    update: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None


_recording: ContextVar[_Tape | None] = ContextVar("recording", default=None)


class _TapedCache(ArraysCache):
    __slots__ = ("tape",)  # a slot, so that a snapshot of the fields leaves it out
    tape: _Tape


class RecurrentStore(SnapshotStore):
    keeps_rows = True

    def __init__(self, slots: int) -> None:
        super().__init__(_TapedCache(slots))

    def measure(self, length: int) -> Size:
        size = super().measure(length)
        if size.state and (update := self.handle.tape.update):
            rule, arguments, _ = update
            row = sum(arguments[place].nbytes // arguments[place].shape[1] for place in _RULES[rule])
            row *= 3 if rule is ssm.ssm_update else 1  # its time steps are a slice of the layer's whole projection
            size = size._replace(pass_row=size.pass_row + row)
        return size

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        if not rows:
            self.load(saved, length)
            return
        tape = self.handle.tape
        self.handle[0] = mx.contiguous(tape.convolved[:, rows : rows + self.handle[0].shape[1]])
        if tape.update:
            rule, arguments, options = tape.update
            kept = [each[:, :rows] if place in _RULES[rule] else each for place, each in enumerate(arguments)]
            self.handle[1] = rule(*kept, **options)[1]


def record_recurrences(module: nn.Module) -> bool:
    """Make the layers that can be replayed record their inputs, and say whether the model has any."""
    found = False
    for layer in module.modules():
        kind: Any = type(layer)
        if convolution := _MIXERS.get(f"{kind.__module__}.{kind.__name__}"):
            layer.__class__ = _recording_mixer(kind)
            layer[convolution].__class__ = _recording_convolution(layer[convolution].__class__)
            names = vars(sys.modules[kind.__module__])
            names |= {rule.__name__: partial(_recording_rule, rule) for rule in _RULES if rule.__name__ in names}
            found = True
    return found


@cache
def _recording_mixer(kind: Any) -> type:
    def call(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        x, *others = *arguments, *options.values()  # the families order and name these differently
        tape = None
        for given in others:
            if isinstance(given, _TapedCache):
                given.tape = _Tape()
                tape = given.tape if x.shape[1] <= ROUND_ROWS else None
        before = _recording.set(tape)
        try:
            return kind.__call__(self, *arguments, **options)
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


def _recording_rule(rule: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if tape := _recording.get():
        tape.update = rule, arguments, options
    return rule(*arguments, **options)
