"""Which back end runs: `metal` on Apple Silicon, `cpu` with the native kernels, or plain `mlx`, as on CUDA."""

import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

import mlx.core as mx

from edgespec.errors import InputError
from edgespec.notices import notice_once

MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]
BACKENDS = ("metal", "cpu", "mlx")
_REMEDY = "install a C++20 compiler and reinstall edgespec, with pip's --no-cache-dir, to get them"


def backend() -> str:
    """The best back end of this machine, unless EDGESPEC_BACKEND names one."""
    forced = os.environ.get("EDGESPEC_BACKEND", "").lower()
    if forced and forced not in BACKENDS:
        raise InputError(f"EDGESPEC_BACKEND must be one of {', '.join(BACKENDS)}, not {forced!r}.")
    if forced == "metal" and not mx.metal.is_available():
        raise InputError("EDGESPEC_BACKEND is metal, but this machine has no Apple GPU. Unset it.")
    if forced == "cpu" and on_cuda():
        raise InputError("EDGESPEC_BACKEND is cpu, but MLX runs on a CUDA GPU here. Unset it.")
    if forced == "cpu" and native_problem():
        raise InputError(f"EDGESPEC_BACKEND is cpu, but {native_problem()}.")
    if forced:
        return forced
    if mx.metal.is_available():
        return "metal"
    if on_cuda():
        notice_once("Running on a CUDA GPU with MLX's own operations, which compile on first use and can take minutes.")
        return "mlx"
    if not native_problem():
        return "cpu"
    notice_once(f"Running on plain MLX, which is many times slower, because {native_problem()}.")
    return "mlx"


def on_cuda() -> bool:
    return mx.cuda.is_available() and mx.default_device() == mx.gpu


@cache
def native() -> Any:
    """The compiled extension. Its `isa` names the instruction set in use."""
    extension: Any = import_module("_edgespec_cpu")
    switch, extension.isa = extension.use_isa, extension.supported_isas()[-1]

    def use_isa(name: str) -> None:
        switch(name)
        extension.isa = name

    extension.use_isa = use_isa
    return extension


@cache
def native_problem() -> str | None:
    """Why the native kernels cannot be used, or None if they can."""
    if sys.platform != "linux":
        return "the native kernels are for Linux only"
    try:
        built_for = native().mlx_version
    except ModuleNotFoundError:
        return f"the native kernels were not built; {_REMEDY}"
    except ImportError as error:
        return f"the native kernels do not load ({error}); {_REMEDY}"
    if built_for != MLX_VERSION:
        return f"the native kernels were built for MLX {built_for}, not {MLX_VERSION}; reinstall edgespec"
    return None
