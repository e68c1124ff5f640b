"""Making gated-delta, state-space and short-convolution layers record what feeds their state during a round."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm
from mlx_lm.models.cache import ArraysCache

from edgespec.models.families import family_of
from edgespec.models.host import setting
from edgespec.models.patches import mix_in, replace_function
from edgespec.models.protocols import ROUND_ROWS

# An update rule: the places of those of its arguments that have one row per token
RULES: dict[Callable[..., Any], tuple[int, ...]] = {
    gated_delta.gated_delta_update: (0, 1, 2, 3, 4),
    ssm.ssm_update: (0, 2, 3, 5),
}


@dataclass
class Tape:
    convolved: mx.array | None = None  # [1, kernel - 1 + rows, channels]: the old tail, then the new rows
    update: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None


class TapedCache(ArraysCache):
    __slots__ = ("tape",)  # a slot, so that a snapshot of the fields leaves it out
    tape: Tape


_recording: ContextVar[Tape | None] = ContextVar("recording", default=None)
_singly: ContextVar[bool] = ContextVar("singly", default=False)


def record_recurrences(module: nn.Module) -> bool:
    """Make the layers that can be replayed record their inputs, and say whether the model has any."""
    layers = _with_wrapped_rules(module)
    for layer in layers:
        mix_in(layer, _RecordingLayer)
        mix_in(next(part for part in layer.values() if isinstance(part, nn.Conv1d)), _RecordingConvolution)
    return bool(layers)


def one_sequence_at_a_time(module: nn.Module) -> AbstractContextManager[object]:
    """For a batch without a cache. In plain MLX, an update rule holds the state of every token until it is done."""
    _with_wrapped_rules(module)
    return setting(_singly, True)


def _with_wrapped_rules(module: nn.Module) -> list[nn.Module]:
    """The module's recurrent layers, which from now on call their rules through `_update`."""
    layers = [layer for layer in module.modules() if type(layer).__name__ == family_of(layer).recurrent]
    for layer in layers:
        for rule in RULES:
            replace_function(layer, sys.modules[rule.__module__], rule.__name__, partial(_update, rule))
    return layers


class _RecordingLayer(nn.Module):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        x, *others = *arguments, *options.values()  # the families order and name these differently
        tape = None
        for given in others:
            if isinstance(given, TapedCache):
                given.tape = Tape()
                tape = given.tape if x.shape[1] <= ROUND_ROWS else None
        with setting(_recording, tape):
            return super().__call__(*arguments, **options)


class _RecordingConvolution(nn.Module):
    def __call__(self, x: mx.array) -> Any:
        if tape := _recording.get():
            tape.convolved = x
        return super().__call__(x)


def _update(rule: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if _singly.get():
        return _update_singly(rule, arguments, options)
    if tape := _recording.get():
        tape.update = rule, arguments, options
    return rule(*arguments, **options)


def _update_singly(rule: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> list[mx.array]:
    results = []
    for sequence in range(len(arguments[0])):
        own = [each[sequence, None] if place in RULES[rule] else each for place, each in enumerate(arguments)]
        results.append(rule(*own, **options))
        mx.eval(results[-1])
    return [mx.concatenate([*parts]) for parts in zip(*results, strict=True)]
