"""What the tests of the native kernels share."""

import mlx.core as mx
import numpy as np
import pytest

from edgespec.mlx_kernels.backend import native, native_problem
from edgespec.models.loading.weights import WeightsLoader

needs_kernels = pytest.mark.skipif(bool(native_problem()), reason=f"{native_problem()}")


@pytest.fixture(params=[] if native_problem() else native().supported_isas())
def isa(request):
    native().use_isa(request.param)
    yield request.param
    native().use_isa(native().supported_isas()[-1])


def load(folder, bits=None, adapter=None, report=lambda *_: None):
    return WeightsLoader(folder, bits=bits, adapter=adapter, fingerprint=str(folder)).load(report, calibration)[0]


def calibration():
    return [ids(64, seed).tolist() for seed in (8, 9)]


def normal(*shape, dtype=mx.float32, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).astype(dtype)


def ids(count, seed=0):
    return mx.array(np.random.default_rng(seed).integers(0, 256, count), mx.int32)


def error(values, expected):
    """The norm of the difference over the norm of what was expected."""
    assert values.shape == expected.shape
    values, expected = values.astype(mx.float32), expected.astype(mx.float32)
    return (mx.linalg.norm(values - expected) / mx.linalg.norm(expected)).item()


def mean_kl(expected, logits):
    p, q = (x - mx.logsumexp(x, -1, keepdims=True) for x in (expected.astype(mx.float32), logits.astype(mx.float32)))
    return (mx.exp(p) * (p - q)).sum(-1).mean().item()
