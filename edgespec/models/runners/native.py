"""Putting the native CPU kernels into a loaded model. What they do not cover stays on MLX."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import activations

from edgespec.mlx_kernels.backend import native
from edgespec.models.runners.native_layers import Native, convert
from edgespec.models.vision.native import NATIVE_TOWER_LAYERS

# Raised whenever a kernel's results change, since caches saved before then no longer continue exactly.
NUMERICS = 2

_active = ContextVar("native_ops", default=False)
# Inside `native_ops`, by the id of each array from `decoded`: that array, its codes and their bits.
_codes: ContextVar[dict[int, tuple[mx.array, mx.array, int]]] = ContextVar("codes")


def accelerate(module: nn.Module) -> None:
    """Swap the layers of any module tree for native ones, in place. Only the `cpu` back end may call this."""
    for layer in module.modules():
        source = vars(sys.modules[type(layer).__module__])
        if source.get("swiglu") is activations.swiglu and source is not vars(activations):
            source["swiglu"] = _switched_swiglu
        if type(layer) in _WRAPPED:
            layer.__class__ = _WRAPPED[type(layer)]
        else:
            convert(layer)
        if isinstance(layer, Native):
            mx.eval(layer.parameters())  # now, so that only one layer at a time is held twice


def uncovered_formats(module: nn.Module) -> set[str]:
    """The kinds of quantized layer that `accelerate` left to MLX."""
    return {
        f"{type(layer).__name__}, {layer.bits}-bit {layer.mode} in groups of {layer.group_size}"
        for layer in module.modules()
        if hasattr(layer, "mode") and "scales" in layer and not isinstance(layer, Native)
    }


@contextmanager
def native_ops() -> Iterator[None]:
    """Attention, RMS norm, RoPE and SwiGLU are native inside this block, in this thread only."""
    active, codes = _active.set(True), _codes.set({})
    try:
        with _switches:
            yield
    finally:
        _active.reset(active)
        _codes.reset(codes)


def decoded(codes: mx.array, bits: int, dtype: mx.Dtype) -> mx.array:
    """Quantized keys or values as floats, which stay unevaluated if only native attention reads them."""
    floats = native().decode(codes, bits, dtype)
    _codes.get({})[id(floats)] = floats, codes, bits
    return floats


@cache
def rope_frequencies(dims: int, base: float, scale: float) -> mx.array:
    """Radians per position, for each pair."""
    return mx.array([scale * base ** (-i / dims) for i in range(0, dims, 2)], mx.float32)


def _switch(stock: Callable[..., mx.array], fast: Callable[..., mx.array | None]) -> Callable[..., mx.array]:
    """A function that is `fast` inside `native_ops`, unless that returns None, and is otherwise `stock`."""

    @wraps(stock)
    def switched(*args: Any, **options: Any) -> mx.array:
        result = fast(*args, **options) if _active.get() else None
        return stock(*args, **options) if result is None else result

    return switched


class _Switches:
    """Puts switches into `mx.fast` while any thread needs them. Models look there at each call, and nowhere else."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stock: dict[str, Callable[..., mx.array]] = {}

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stock = {name: getattr(mx.fast, name) for name in _FAST}
                for name, fast in _FAST.items():
                    setattr(mx.fast, name, _switch(self._stock[name], fast))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for name, stock in self._stock.items():
                    setattr(mx.fast, name, stock)


def _covered(*arrays: mx.array) -> bool:
    return all(map(native().covers, arrays))


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float, *, stream: Any = None) -> mx.array | None:
    covered = _covered(x) if weight is None else _covered(x, weight)
    return native().rms_norm(x, weight, eps) if covered else None


def _swiglu(gate: mx.array, x: mx.array) -> mx.array | None:
    return native().swiglu(gate, x) if gate.shape == x.shape and _covered(gate, x) else None


def _rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
    stream: Any = None,
) -> mx.array | None:
    if a.ndim < 3 or not _covered(a):
        return None
    frequencies = rope_frequencies(dims, base, scale) if freqs is None else scale / freqs.astype(mx.float32)
    return native().rope(a, frequencies, traditional, offset if isinstance(offset, mx.array) else mx.array(offset))


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: str | mx.array | None = None, **others: Any
) -> mx.array | None:
    if any(other is not None for other in others.values()) or not _covered(q, k, v) or q.shape[0] != k.shape[0]:
        return None
    bits, coded = 0, _codes.get()
    if id(k) in coded and id(v) in coded:
        (_, k, bits), (_, v, _) = coded[id(k)], coded[id(v)]
    if not isinstance(mask, mx.array):
        return native().attention(q, k, v, scale, mask == "causal", None, bits)
    if mask.dtype != mx.bool_ or mask.shape[-1:] != k.shape[2:3]:
        return None
    return native().attention(q, k, v, scale, False, mask, bits)


_FAST: dict[str, Callable[..., mx.array | None]] = {
    "rms_norm": _rms_norm,
    "rope": _rope,
    "scaled_dot_product_attention": _attention,
}
_switches = _Switches()
_switched_swiglu = _switch(activations.swiglu, _swiglu)


class NativeRMSNorm(nn.RMSNorm):
    def __call__(self, x: mx.array) -> mx.array:
        result = _rms_norm(x, self.weight, self.eps)
        return super().__call__(x) if result is None else result


class NativeRoPE(nn.RoPE):
    def __call__(self, x: mx.array, offset: Any = 0) -> mx.array:
        result = _rope(x, self.dims, traditional=self.traditional, base=self.base, scale=self.scale, offset=offset)
        return super().__call__(x, offset) if result is None else result


_WRAPPED: dict[type, type] = {nn.RMSNorm: NativeRMSNorm, nn.RoPE: NativeRoPE, **NATIVE_TOWER_LAYERS}
