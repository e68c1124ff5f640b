from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models.base import create_causal_mask

from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.patches.native_ops import accelerate, native_ops
from edgespec.models.protocols import Rows
from tests.models.kernels import error, ids, isa, load, needs_kernels, normal  # noqa: F401
from tests.tiny import KINDS, make_model

pytestmark = needs_kernels
on_each_isa = pytest.mark.usefixtures("isa")


def attention(q, k, v, mask=None, **options):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask, **options)


def both(call):
    with native_ops():
        ours = call()
    return ours, call()


@on_each_isa
@pytest.mark.parametrize(("width", "value_width"), [(5, 5), (64, 64), (80, 33)])
@pytest.mark.parametrize("kind", ["none", "causal", "window", "holes"])
def test_attention_agrees_with_mlx(width, value_width, kind):
    q, k, v = normal(2, 6, 19, width), normal(2, 2, 60, width)[:, :, :53], normal(2, 2, value_width, 53).swapaxes(2, 3)
    masks = {"causal": "causal", "window": create_causal_mask(19, 34, 9), "holes": normal(2, 6, 19, 53) > 0}
    assert error(*both(lambda: attention(q, k, v, masks.get(kind)))) < 1e-5


@on_each_isa
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_attention_is_the_same_wherever_a_window_lies_and_whatever_is_masked(dtype):
    q, k, v = (normal(1, heads, 90, 24, dtype=dtype, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    with native_ops():
        together = attention(q, k, v, create_causal_mask(90, window_size=37))
        for row in (0, 20, 36, 41, 89):
            seen = slice(max(0, row - 36), row + 1)
            assert mx.array_equal(
                attention(q[:, :, row : row + 1], k[:, :, seen], v[:, :, seen])[:, :, 0], together[:, :, row]
            )


def test_attention_with_sinks_or_an_added_mask_stays_on_mlx():
    q, k = normal(1, 2, 3, 8), normal(1, 2, 5, 8)
    assert mx.array_equal(*both(lambda: attention(q, k, k, normal(3, 5))))
    assert mx.array_equal(*both(lambda: attention(q, k, k, sinks=normal(2))))


@on_each_isa
@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("offset", [0, 70, [3, 40]])
def test_rope_agrees_with_mlx(traditional, offset):
    x, offset = normal(2, 7, 3, 22).swapaxes(1, 2), mx.array(offset) if isinstance(offset, list) else offset
    options = {"traditional": traditional, "offset": offset}
    assert error(*both(lambda: mx.fast.rope(x, 22, base=1e4, scale=0.5, **options))) < 1e-5
    assert (
        error(*both(lambda: mx.fast.rope(x, 6, base=None, scale=1, freqs=mx.array([1, 9, mx.inf]), **options))) < 1e-5
    )


@on_each_isa
@pytest.mark.parametrize("width", [1, 23, 5000])
def test_rms_norm_agrees_with_mlx(width):
    assert error(*both(lambda: mx.fast.rms_norm(normal(3, width), normal(width), 1e-3))) < 1e-5
    assert error(*both(lambda: mx.fast.rms_norm(normal(3, width), None, 1e-3))) < 1e-5


@on_each_isa
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_results_are_rounded_to_16_bits_as_mlx_rounds_them(dtype):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = mx.array([[1.25]], dtype)
    accelerate(layer)
    every = mx.arange(2**16).astype(mx.uint16).view(dtype)[:, None]
    assert mx.array_equal(layer(every), (every.astype(mx.float32) * 1.25).astype(dtype), equal_nan=True)


def test_other_threads_and_compiled_functions_keep_mlx_own_operations():
    def norm(x=None):
        return mx.fast.rms_norm(normal(4, 300, dtype=mx.bfloat16), normal(300, dtype=mx.bfloat16), 1e-5).tolist()

    gradient = mx.compile(mx.grad(lambda x: mx.fast.rms_norm(2 * x, None, 1e-5).sum()))
    ours, stock = both(norm)
    assert ours != stock
    with native_ops(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(norm).result() == stock
        pool.submit(mx.clear_streams)
        assert gradient(normal(8)).shape == (8,)


@pytest.mark.parametrize("kind", KINDS)
def test_an_accelerated_model_gives_the_logits_of_the_original(tmp_path, kind):
    module, tokens = load(make_model(tmp_path, kind)), ids(21)[None]
    expected = module(tokens)
    accelerate(module)
    with native_ops():
        assert error(module(tokens), expected) < 1e-4


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("family", ["llama4_text", "seed_oss"])
def test_models_that_multiply_by_their_embedding_weights_still_work(tmp_path, family, bits):
    extras = {"intermediate_size_mlp": 128, "no_rope_layers": [1, 0], "use_qk_norm": True, "tie_word_embeddings": True}
    module, tokens = load(make_model(tmp_path, model_type=family, **extras), bits), ids(9)[None]
    expected = module(tokens)
    accelerate(module)
    with native_ops():
        assert error(module(tokens), expected) < 0.05


@pytest.mark.parametrize(("dtype", "bits"), [(mx.float32, None), (mx.bfloat16, None), (mx.bfloat16, 8)], ids=str)
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma3", "lfm2", "qwen3_5", "moe"])
def test_op_by_op_logits_do_not_depend_on_how_many_rows_run_together(tmp_path, monkeypatch, kind, dtype, bits):
    monkeypatch.setattr("edgespec.models.runners.choosing.fused_runner", lambda *arguments: None)
    folder = make_model(tmp_path, dtype=dtype, **({"kind": kind} if kind in KINDS else {"model_type": kind}))
    runner, tokens = load_model(str(folder), bits=bits, progress=ignore).runner, ids(42)

    def logits(step):
        cache = runner.new_cache()
        return mx.concatenate([runner.run([Rows(part, cache, step)]).logits for part in tokens.reshape(-1, step)])

    together = logits(42)
    assert mx.array_equal(logits(1), together)
    assert mx.array_equal(logits(7), together)
