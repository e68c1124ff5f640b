"""What differs between the back ends. Other code asks one of these objects, and never compares names."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from mlx import nn

from edgespec.mlx_kernels.backend import MLX_VERSION, backend, on_cuda
from edgespec.models.runners.native import NUMERICS, accelerate, native_ops


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    patch: Callable[[nn.Module], None] = lambda module: None  # swaps the layers of a module tree for its own, in place
    ops: Callable[[], AbstractContextManager[object]] = nullcontext  # the block in which patched modules are called
    native: bool = False  # has the native extension's quantizer and fused runner
    exact_families: frozenset[str] = frozenset()  # model types whose rows are exact even when they cannot be fused
    cheap_sync: bool = False  # the host loses nothing by waiting for an array; a GPU would idle meanwhile
    weighs_exactness: bool = False  # checks and times exact rows unasked; on a CPU that would take minutes
    matrix_kernels: bool = False  # can run the Metal kernels for exact rows
    numerics: tuple[object, ...] = (NUMERICS, MLX_VERSION)  # changes whenever the same weights give other bits


_NATIVE_FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "gemma3_text", "lfm2", "smollm3"}

BACKENDS = {
    "metal": Backend(name="metal", weighs_exactness=True, matrix_kernels=True),
    "mlx": Backend(name="mlx"),
    "cpu": Backend(
        name="cpu",
        patch=accelerate,
        ops=native_ops,
        native=True,
        exact_families=frozenset(_NATIVE_FAMILIES),
        cheap_sync=True,
    ),
}


def current_backend() -> Backend:
    """The best back end of this machine, unless EDGESPEC_BACKEND names one."""
    found = BACKENDS[backend()]
    return replace(found, weighs_exactness=True) if on_cuda() else found
