"""Layers that follow a plan for exact rows while one is active, and are MLX's own at all other times.

So a prompt, and a drafter that borrows the head, lose nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_map
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear, SwitchMLP
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear

from edgespec.mlx_kernels.exact.plan import Plan
from edgespec.mlx_kernels.exact.stock import Band, Matrix, Product
from edgespec.models.patches import mix_in
from edgespec.models.patches.native_layers import Native

active_plan: ContextVar[Plan | None] = ContextVar("active_plan", default=None)

_SORTED_FROM = 64  # choices of an expert in one call, from which mlx-lm sorts them and rows meet in one product


class _Multiplying(nn.Module):
    def multiply(self, plan: Plan, x: mx.array) -> mx.array:
        product = self._product(x.dtype)
        if x.ndim == 3 and x.shape[0] == 1:
            return plan.multiply(product, x)
        return plan.multiply(product, _as_rows(x)).reshape(*x.shape[:-1], -1)

    @cached_property
    def _product(self) -> Callable[[mx.Dtype], Product]:
        if "scales" in self:
            matrix = Matrix(self.weight, self.scales, self.get("biases"), self.group_size, self.bits, self.mode)
        else:
            matrix = Matrix(self.weight)
        return cache(lambda dtype: Product(matrix, dtype))


class _Linear(_Multiplying):
    def __call__(self, x: mx.array) -> mx.array:
        if (plan := active_plan.get()) is None:
            return super().__call__(x)
        y = self.multiply(plan, x)
        return y + self["bias"] if "bias" in self else y


class _Embedding(_Multiplying):
    def as_linear(self, x: mx.array) -> mx.array:
        plan = active_plan.get()
        return super().as_linear(x) if plan is None else self.multiply(plan, x)  # type: ignore[misc]


class _Experts(nn.Module):
    """Unsorted, each row is multiplied by each of its experts on its own."""

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        if (plan := active_plan.get()) is None:
            return super().__call__(x, indices)
        unsorted = max(1, (_SORTED_FROM - 1) // indices.shape[-1])
        band = Band(1, min(plan.experts_band().most, unsorted))
        return band.apply(super().__call__, _as_rows(x), _as_rows(indices)).reshape(*indices.shape, -1)


class _RowByRow(nn.Module):
    """For a small layer that multiplies by bare arrays: a router, or an adapter."""

    def __call__(self, x: mx.array) -> Any:
        call = super().__call__
        if active_plan.get() is None or x.size == x.shape[-1]:
            return call(x)
        results = [call(row.reshape(*[1] * (x.ndim - 1), -1)) for row in x.flatten(0, -2)]
        return tree_map(lambda *rows: mx.concatenate(list(rows)).reshape(*x.shape[:-1], -1), *results)


_MIXINS: dict[type, type] = {
    nn.Linear: _Linear,
    nn.QuantizedLinear: _Linear,
    nn.Embedding: _Embedding,
    nn.QuantizedEmbedding: _Embedding,
    SwitchGLU: _Experts,
    SwitchMLP: _Experts,
}


def uncovered_layer(module: nn.Module) -> str | None:
    """The name of a kind of layer that cannot be made exact, if the model has one."""
    return next((type(layer).__name__ for layer in module.modules() if not _is_covered(layer)), None)


def follow_plans(module: nn.Module) -> Callable[[], None]:
    """Make the layers follow the active plan, until the result is called."""
    originals = [(layer, type(layer), mixin) for layer in module.modules() if (mixin := _mixin_for(layer))]
    for layer, _, mixin in originals:
        mix_in(layer, mixin)

    def undo() -> None:
        for layer, kind, _ in originals:
            layer.__class__ = kind

    return undo


def _mixin_for(layer: nn.Module) -> type | None:
    is_router = type(layer).__name__.endswith(("Gate", "Router")) and _has_matrix(layer)
    return _RowByRow if is_router or isinstance(layer, LoRALinear | DoRALinear) else _MIXINS.get(type(layer))


def _is_covered(layer: nn.Module) -> bool:
    if type(layer).__name__ == "DynamicNTKScalingRoPE":  # its frequencies follow the last row of the pass
        return False
    if isinstance(layer, nn.Conv1d):
        return layer.weight.shape[-1] == 1  # each channel on its own, which is no matrix product
    known = isinstance(layer, Native | SwitchLinear | QuantizedSwitchLinear) or _mixin_for(layer)
    return bool(known) or not _has_matrix(layer)


def _has_matrix(layer: nn.Module) -> bool:
    return any(isinstance(value, mx.array) and value.ndim > 1 for value in layer.values())


def _as_rows(x: mx.array) -> mx.array:
    return x.reshape(1, -1, x.shape[-1])
