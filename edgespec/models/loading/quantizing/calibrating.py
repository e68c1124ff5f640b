"""One pass of the model over a text, in which each matrix is quantized as soon as its inputs are known.

So only one matrix is in float at a time, and no family's order of layers needs to be described.
"""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear

from edgespec.mlx_kernels import rounding
from edgespec.models.backends import current_backend
from edgespec.models.families import family_of
from edgespec.models.loading.quantizing import importance
from edgespec.models.memory import release_freed_memory
from edgespec.models.patches import mix_in
from edgespec.models.patches.native_ops import switch_activations
from edgespec.models.patches.recurrence import one_sequence_at_a_time

_PLAIN_CPU_TOKENS = 256  # MLX's own CPU products would take hours over the whole text


class _Waiting(nn.Module):
    """A quantized layer until its first call. `_original` holds its own class, float weights and callback."""

    def __call__(self, x: mx.array, *routing: Any, **options: Any) -> mx.array:
        weights, on_done = stop_waiting(self)
        if self.bits == 8:  # which loses too little to gain from it
            counts = None
        elif isinstance(self, QuantizedSwitchLinear):
            counts = importance.of_experts(x, routing[0], len(weights), self.group_size)
        else:
            counts = importance.of_columns(x, self.group_size)
        self.weight, self.scales, self.biases = rounding.quantize(weights, self.group_size, self.bits, counts)
        del weights
        on_done()
        fast = copy.copy(self)
        current_backend().patch(fast)
        release_freed_memory()
        return fast(x, *routing, **options)


def wait_for_inputs(layer: nn.Module, weights: mx.array, on_done: Callable[[], None]) -> None:
    """Have a quantized layer take its codes anew from the float `weights` when it is first called."""
    vars(layer)["_original"] = type(layer), weights, on_done
    mix_in(layer, _Waiting)


def stop_waiting(layer: nn.Module) -> tuple[mx.array, Callable[[], None]]:
    """Give a layer its own class back, and return what `wait_for_inputs` was given."""
    layer.__class__, weights, on_done = vars(layer).pop("_original")
    return weights, on_done


def read_text(module: nn.Module, rows: list[list[int]], widest: int) -> None:
    """The rows go through the model side by side. Its logits are never worked out."""
    wanted = max(1, widest // 64)  # a narrow model needs fewer, and takes them from all over the text
    tokens, backend = mx.array(rows[:: -(-len(rows) // wanted)]), current_backend()
    if backend.native:
        switch_activations(module)  # or the bits would depend on whether one of its family had been loaded before
    elif mx.default_device() == mx.cpu:
        tokens = tokens[:, : -(-_PLAIN_CPU_TOKENS // len(tokens))]
    with backend.ops(), one_sequence_at_a_time(module):
        module(tokens, cache=module.make_cache() if family_of(module).shares_cache else None)
