"""Putting the native CPU kernels into a loaded model. What they do not cover stays on MLX."""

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
from edgespec.models.host import setting
from edgespec.models.patches import replace_function
from edgespec.models.patches.native_layers import Native, convert

# Raised whenever a kernel's results change, since caches saved before then no longer continue exactly.
NUMERICS = 3

# Set only inside `native_ops`. By the id of each array from `decoded`: that array, its codes and their bits.
_codes: ContextVar[dict[int, tuple[mx.array, mx.array, int]]] = ContextVar("codes")
_lock = threading.Lock()
_blocks: list[dict[str, Any]] = []  # for each open `native_ops`, the functions that `mx.fast` had before the first


def accelerate(module: nn.Module) -> None:
    """Swap the layers of any module tree for native ones, in place. Only the `cpu` back end may call this."""
    switch_activations(module)
    for layer in module.modules():
        convert(layer)
        if isinstance(layer, Native):
            mx.eval(layer.parameters())  # now, so that only one layer at a time is held twice


def switch_activations(module: nn.Module) -> None:
    """Make SwiGLU native inside `native_ops`, for this module and all others of its family."""
    replace_function(module, activations, "swiglu", _switched_swiglu)


def uncovered_formats(module: nn.Module) -> set[str]:
    """The kinds of quantized layer that `accelerate` left to MLX."""
    return {
        f"{type(layer).__name__}, {layer.bits}-bit {layer.mode} in groups of {layer.group_size}"
        for layer in module.modules()
        if hasattr(layer, "mode") and "scales" in layer and not isinstance(layer, Native)
    }


@contextmanager
def native_ops() -> Iterator[None]:
    """Attention, RMS norm, RoPE and SwiGLU are native inside this block, in this thread only.

    Models look in `mx.fast` at each call, so switches are there for as long as any thread is in such a block.
    """
    with _lock:
        _blocks.append(_blocks[0] if _blocks else {name: getattr(mx.fast, name) for name in _FAST})
        if len(_blocks) == 1:
            vars(mx.fast).update({name: _switch(stock, _FAST[name]) for name, stock in _blocks[0].items()})
    try:
        with setting(_codes, {}):
            yield
    finally:
        with _lock:
            originals = _blocks.pop()
            if not _blocks:
                vars(mx.fast).update(originals)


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
        result = fast(*args, **options) if _codes.get(None) is not None else None
        return stock(*args, **options) if result is None else result

    return switched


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
_switched_swiglu = _switch(activations.swiglu, _swiglu)
