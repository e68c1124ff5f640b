import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear

from edgespec.models.patches.native_ops import accelerate, uncovered_formats
from edgespec.models.vision.layers import TowerAttention, TowerGelu, TowerLinear, TowerNorm, accelerate_tower
from tests.models.kernels import error, isa, needs_kernels, normal  # noqa: F401

pytestmark = [needs_kernels, pytest.mark.usefixtures("isa")]

# How far a result may be from float32's, through the rounding of its own format.
ROUNDING = {mx.float32: 1e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}
INT8 = 0.012
# Arguments of `to_quantized`: the group, the bits and the mode.
SCHEMES = [(64, 2), (32, 3), (32, 4), (128, 5), (64, 6), (64, 8), (32, 4, "mxfp4")]


def filled(layer, dtype=mx.float32):
    layer.load_weights([(name, normal(*x.shape, dtype=dtype)) for name, x in tree_flatten(layer.parameters())])
    return layer


def check_rows(layer, x, expected, tolerance):
    together = layer(x)
    assert together.dtype == x.dtype
    assert error(together, expected) < tolerance
    for step in (1, 3, 6):
        assert mx.array_equal(mx.concatenate([layer(x[i : i + step]) for i in range(0, len(x), step)]), together)


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 33), (130, 70)])
def test_float_products_are_right_and_the_same_for_any_number_of_rows(dtype, inputs, outputs):
    layer, x = filled(nn.Linear(inputs, outputs), dtype), normal(67, inputs, dtype=dtype)
    expected = layer(x.astype(mx.float32))
    accelerate(layer)
    check_rows(layer, x, expected, ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("group", "outputs"), [(32, 5), (64, 64), (128, 97)])
def test_quantized_products_are_right_and_the_same_for_any_number_of_rows(dtype, bits, group, outputs):
    layer = filled(nn.Linear(3 * group, outputs), dtype).to_quantized(group, bits)
    x = normal(67, 3 * group, dtype=dtype)
    expected = layer(x.astype(mx.float32))
    accelerate(layer)
    check_rows(layer, x, expected, INT8)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_format_is_multiplied_natively(scheme):
    layer, x = filled(nn.Linear(256, 37), mx.float16).to_quantized(*scheme), normal(15, 256, dtype=mx.float16)
    expected = layer(x.astype(mx.float32))
    accelerate(layer)
    assert not uncovered_formats(layer)
    check_rows(layer, x, expected, INT8)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("group", [32, 64])
def test_no_sum_overflows_with_the_largest_weights_and_inputs(bits, group):
    """Weights are at either end of their range, and some output has each row's signs or their opposites."""
    generator = np.random.default_rng(0)
    signs = np.concatenate([np.ones((8, 128)), generator.choice([-1.0, 1.0], (24, 128))])
    sizes = generator.uniform(0.9, 1, signs.shape) * (generator.random(signs.shape) < np.linspace(1, 0.2, 32)[:, None])
    signs[:, ::group], signs[:, 1::group] = 1, -1
    layer = nn.Linear(128, 64, bias=False)
    layer.weight = mx.array(np.concatenate([signs, -signs]), mx.float32)
    layer, x = layer.to_quantized(group, bits), mx.array(np.concatenate([signs * sizes, -signs * sizes]), mx.float32)
    expected = layer(x)
    accelerate(layer)
    assert (abs(layer(x) - expected).max(axis=1) < INT8 * abs(expected).max(axis=1)).all()


def test_an_outlier_among_the_inputs_leaves_the_others_their_precision():
    layer, x = filled(nn.Linear(256, 40, bias=False)), normal(5, 256)
    layer.weight[:, :64] = 0
    x[:, 7] = 3000
    layer = layer.to_quantized(64, 8)
    expected = layer(x)
    accelerate(layer)
    assert error(layer(x), expected) < INT8


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_saturate(bits, sign):
    layer = nn.QuantizedLinear(128, 8, bias=False, group_size=128, bits=bits)
    layer.weight, layer.scales, layer.biases = ~mx.zeros_like(layer.weight), mx.ones((8, 1)), mx.zeros((8, 1))
    accelerate(layer)
    assert layer(mx.full(128, sign * 127.0)).tolist() == pytest.approx([sign * 127 * 128 * (2**bits - 1)] * 8)


def test_zeros_give_zeros_and_a_nan_spoils_its_own_row_only():
    layer = filled(nn.Linear(64, 8, bias=False)).to_quantized(64, 8)
    accelerate(layer)
    x = mx.zeros((2, 64))
    x[1, 40] = mx.nan
    zeros, spoiled = layer(x)
    assert not zeros.any()
    assert mx.isnan(spoiled).all()


@pytest.mark.parametrize("scheme", [None, *SCHEMES], ids=str)
def test_an_embedding_looks_up_rows_and_serves_as_a_head(scheme):
    layer = filled(nn.Embedding(45, 128))
    layer = layer.to_quantized(*scheme) if scheme else layer
    tokens, x = mx.array([[0, 44, 32], [31, -1, 7]]), normal(2, 3, 128)
    rows, logits = layer(tokens), layer.as_linear(x)
    accelerate(layer)
    assert layer(tokens).dtype == rows.dtype
    assert error(layer(tokens), rows) < 1e-6
    assert error(layer.as_linear(x), logits) < INT8
    assert mx.isnan(layer(mx.array([45]))).all()


@pytest.mark.parametrize("scheme", [None, *SCHEMES], ids=str)
def test_each_row_goes_through_its_own_experts(scheme):
    layer = filled(SwitchLinear(128, 32, 5))
    layer = layer.to_quantized(*scheme) if scheme else layer
    x, experts = normal(4, 1, 1, 128), mx.array([[4, 0], [1, 4], [0, 3], [4, 4]])
    expected = layer(x, experts)
    accelerate(layer)
    assert error(layer(x, experts), expected) < INT8
    assert mx.array_equal(layer(x[1:2], experts[1:2]), layer(x, experts)[1:2])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_packed_weights_are_held_once_and_still_read_as_mlx_has_them(scheme):
    layer = filled(nn.Linear(1024, 250, bias=False), mx.bfloat16).to_quantized(*scheme)
    before = dict(layer.parameters())
    accelerate(layer)
    assert sum(x.nbytes for x in layer.parameters().values()) < 1.05 * sum(x.nbytes for x in before.values())
    for name, array in before.items():
        assert mx.array_equal(getattr(layer, name), array)


@pytest.mark.parametrize("scheme", [(16, 4, "nvfp4"), (32, 8, "mxfp8")], ids=str)
def test_other_formats_stay_on_mlx(scheme):
    layer, x = filled(nn.Linear(64, 8)).to_quantized(*scheme), normal(2, 64)
    expected = layer(x)
    accelerate(layer)
    assert mx.array_equal(layer(x), expected)


def test_strided_and_empty_inputs_work_and_a_wrong_width_is_refused():
    layer, x = filled(nn.Linear(6, 5)), normal(12, 9)[::2].T
    expected = layer(x)
    accelerate(layer)
    assert error(layer(x), expected) < 1e-5
    assert layer(mx.zeros((0, 6))).tolist() == []
    with pytest.raises(ValueError, match="does not fit"):
        layer(normal(2, 7))


@pytest.mark.parametrize("width", [5, 64, 77])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_towers_norm_and_activation_give_what_mlx_does(width, dtype):
    layers, x = nn.Sequential(filled(TowerNorm(width), dtype), TowerGelu()), 30 + 9 * normal(3, width)
    expected = [layer(each) for layer in layers.layers for each in (x, x - 30)]
    accelerate_tower(layers)
    for result, right in zip([layer(each) for layer in layers.layers for each in (x, x - 30)], expected, strict=True):
        assert error(result, right) < 1e-5


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 3, 1), (7, 50, 70), (200, 800, 17)])
@pytest.mark.parametrize(("dtype", "bias"), [(mx.float32, True), (mx.bfloat16, True), (mx.float16, False)])
def test_a_towers_product_gives_what_mlx_does(rows, inputs, outputs, dtype, bias):
    layer, x = filled(TowerLinear(inputs, outputs, bias), dtype), normal(rows, inputs)
    expected = layer(x)
    accelerate_tower(layer)
    assert error(layer(x), expected) < min(ROUNDING[dtype], 1e-3)


def test_a_towers_product_of_rows_that_match_or_have_one_large_number_does_not_overflow():
    layer = TowerLinear(3072, 3, bias=False)
    layer.weight = mx.stack([mx.ones(3072), 1e6 * (mx.arange(3072) == 5), mx.zeros(3072)]).astype(mx.bfloat16)
    expected = layer(layer.weight.astype(mx.float32))
    accelerate_tower(layer)
    assert mx.allclose(layer(layer.weight), expected, rtol=2e-3)


@pytest.mark.parametrize(("rows", "heads", "key_heads", "width"), [(1, 1, 1, 4), (53, 4, 2, 72), (790, 1, 1, 10)])
def test_a_towers_attention_gives_what_mlx_does(rows, heads, key_heads, width):
    layer, queries = TowerAttention(), normal(rows, heads, width)
    keys, values = normal(2, rows, key_heads, width)
    expected = layer(queries, keys, values, 0.3)
    accelerate_tower(layer)
    assert error(layer(queries, keys, values, 0.3), expected) < 1e-5
