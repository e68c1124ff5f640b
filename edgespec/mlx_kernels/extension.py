"""Calls the native kernels in cpu/sampling.cpp and cpu/verifying.cpp."""

import mlx.core as mx

from edgespec.mlx_kernels.backend import native
from edgespec.mlx_kernels.calls import SampleCall, Samples, VerifyCall


def sample(call: SampleCall) -> Samples:
    return call.samples(native().sample(call.inputs(), call.candidates))


def verify(call: VerifyCall) -> mx.array:
    return native().verify(*call)
