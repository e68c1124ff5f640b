"""What differs between the back ends. Other code asks one of these objects, and never compares names."""

import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import mlx.core as mx
from mlx import nn
from mlx_lm._version import __version__ as mlx_lm_version

from edgespec.mlx_kernels.backend import MLX_VERSION, backend, native, on_cuda
from edgespec.models.patches.native_ops import NUMERICS, accelerate, native_ops


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    patch: Callable[[nn.Module], None] = lambda module: None  # swaps the layers of a module tree for its own, in place
    ops: Callable[[], AbstractContextManager[object]] = nullcontext  # the block in which patched modules are called
    native: bool = False  # has the native extension's quantizer and fused runner
    cheap_sync: bool = False  # the host loses nothing by waiting for an array; a GPU would idle meanwhile
    weighs_exactness: bool = False  # checks and times exact rows unasked; on a CPU that would take minutes
    matrix_kernels: bool = False  # can run the Metal kernels for exact rows

    @property
    def numerics(self) -> tuple[object, ...]:
        """If any of these differs, the same weights may give other bits."""
        options = sorted(each for each in os.environ.items() if _may_change_numbers(each[0]))
        device = str(mx.default_device()), mx.device_info().get("device_name"), platform.mac_ver()[0]
        return self.name, NUMERICS, MLX_VERSION, mlx_lm_version, device, options

    @property
    def instruction_set(self) -> str | bool:
        """That of the native kernels, which can be switched at any time. False without them."""
        return self.native and native().isa


BACKENDS = {
    "metal": Backend(name="metal", weighs_exactness=True, matrix_kernels=True),
    "mlx": Backend(name="mlx"),
    "cpu": Backend(name="cpu", patch=accelerate, ops=native_ops, native=True, cheap_sync=True),
}


def current_backend() -> Backend:
    """The best back end of this machine, unless EDGESPEC_BACKEND names one."""
    found = BACKENDS[backend()]
    return replace(found, weighs_exactness=True) if on_cuda() else found


def _may_change_numbers(variable: str) -> bool:
    """MLX_ENABLE_TF32 is one. Those that mlx.launch sets are not."""
    return variable.startswith("MLX_") and variable not in ("MLX_RANK", "MLX_HOSTFILE", "MLX_RING_VERBOSE")
