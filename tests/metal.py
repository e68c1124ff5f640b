"""The Metal back end as the tests have it, in their own process and in each that they start."""

import os
import sys
from dataclasses import replace
from pathlib import Path

EMULATOR_VARIABLE = "EDGESPEC_TEST_EMULATOR"  # the folder of the emulator's programs, under --emulate-metal
STARTUP = Path(__file__).parent / "startup"


def adjust_metal(backends):
    """Exact rows are not weighed unasked, or the clock would decide for each tiny model whether a notice is said."""
    backends["metal"] = replace(backends["metal"], weighs_exactness=False)
    if folder := os.environ.get(EMULATOR_VARIABLE):
        _emulate(Path(folder))


def _emulate(folder):
    """Make Linux look like a Mac: it has Metal, in the emulator, and no native kernels."""
    import mlx.core as mx

    from tests.mlx_kernels.emulator import Emulator

    sys.modules["_edgespec_cpu"] = None
    mx.metal.is_available = lambda: True
    mx.fast.metal_kernel = Emulator(folder).metal_kernel
