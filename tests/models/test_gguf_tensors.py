import mlx.core as mx
import numpy as np
import pytest

from edgespec.errors import ModelError
from edgespec.models.loading.gguf import tensors
from edgespec.models.loading.gguf.architectures import Source
from edgespec.models.loading.gguf.header import read_header
from edgespec.models.loading.gguf.plan import KEPT, REQUANTIZED, scheme_of
from tests.gguf_files import quantized, random_blocks, write_gguf
from tests.models.kernels import error

SHAPE = (2, 5, 256)  # a stack
VALUES = np.random.default_rng(0).normal(0, 0.1, SHAPE)
ROWS = np.array([4, 1, 2, 0])
HEADS_MOVED = np.arange(256).reshape(4, 64)[[2, 0, 3, 1]].ravel()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns a stored tensor's values as MLX reads them after conversion, and as `gguf` does."""
    monkeypatch.setattr(tensors, "CHUNK", 3 * SHAPE[-1])

    def read(stored, dtype=mx.float32, **order):
        tensor = read_header(write_gguf(tmp_path / "a.gguf", "llama", tensors={"a": stored})).tensors["a"]
        source = Source("a", **order)
        if scheme := scheme_of(source, tensor):
            chunks = [
                mx.dequantize(
                    codes, *(x.astype(mx.float32) if x.dtype == dtype else x for x in factors), **scheme._asdict()
                )
                for codes, *factors in tensors.quantized_chunks(source, tensor, dtype, scheme)
            ]
        else:
            chunks = list(tensors.float_chunks(source, tensor, dtype))
        assert max(map(len, chunks)) == 3
        return mx.concatenate(chunks).astype(mx.float32), mx.array(source.apply(stored.values)).flatten(0, -2)

    return read


@pytest.mark.parametrize("kind", KEPT)
def test_codes_keep_their_values_in_any_order_of_rows_and_heads(read, kind):
    for order in ({}, {"rows": ROWS, "columns": HEADS_MOVED}):
        np.testing.assert_allclose(*read(random_blocks(SHAPE, kind), **order), atol=1e-7, rtol=0)


@pytest.mark.parametrize(("kind", "bound"), [("Q8_0", 0), ("Q4_0", 0), ("Q5_1", 0), ("Q4_K", 1e-3)])
def test_float16_holds_a_file_scales(read, kind, bound):
    assert error(*read(random_blocks(SHAPE, kind), mx.float16)) <= bound


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_floats_are_only_rounded_to_the_model_type(read, kind, dtype):
    found, expected = read(quantized(VALUES, kind), dtype, rows=ROWS, columns=HEADS_MOVED)
    assert mx.array_equal(found, expected.astype(dtype))


@pytest.mark.parametrize("kind", REQUANTIZED)
def test_other_types_are_quantized_again_to_within_a_step(read, kind, either_backend):
    found, expected = read(random_blocks(SHAPE, kind), mx.float16, rows=ROWS, columns=HEADS_MOVED)
    assert error(found, expected) < 2 / 2 ** REQUANTIZED[kind].bits


def test_columns_that_break_up_blocks_are_quantized_again(read):
    assert 0 < error(*read(quantized(VALUES, "Q4_0"), columns=np.roll(np.arange(256), 16))) < 0.01


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "F32"])
def test_numbers_that_are_not_finite_are_refused(read, kind):
    stored = random_blocks(SHAPE, kind) if kind != "F32" else quantized(VALUES, kind)
    stored.data[1, 4] = 255
    with pytest.raises(ModelError, match="damaged"), np.errstate(all="ignore"):
        read(stored, mx.float16)
