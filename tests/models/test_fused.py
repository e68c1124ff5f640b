import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given, settings, strategies as st

from edgespec.models.loading.hub import fetch
from edgespec.models.patches.native_ops import accelerate, native_ops
from edgespec.models.protocols import FINAL, Mark, Rows
from edgespec.models.runners.fused import fused_runner
from edgespec.models.tokenizer import Tokenizer
from tests.models.kernels import error, ids, isa, load, mean_kl, needs_kernels  # noqa: F401
from tests.tiny import KINDS, SMOL, WIDTH, make_model

pytestmark = needs_kernels

ODD = {"hidden_size": 50, "intermediate_size": 77, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "sliding_window_pattern": 2,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": WIDTH,
    "hidden_size_per_layer_input": 64,
    "final_logit_softcapping": 3.0,
}
VARIANTS = {
    "llama": {},
    "odd sizes": ODD | {"vocab_size": 291, "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "rope_traditional": True},
    "llama3 rope": {"rope_scaling": SCALED | {"rope_type": "llama3"}},
    "qwen2": {"model_type": "qwen2", "rope_scaling": SCALED | {"rope_type": "linear"}},
    "qwen3": {"model_type": "qwen3", "rope_scaling": SCALED | {"rope_type": "yarn"}},
    "windowed llama": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "qwen3 moe": {"kind": "moe"},
    "qwen3 moe, weights as they are": {"kind": "moe", "norm_topk_prob": False, "mlp_only_layers": [0]},
    "lfm2": {"kind": "lfm2"},
    "lfm2 with biases": {"kind": "lfm2", "conv_bias": True, "conv_L_cache": 4},
    "qwen3.5": {"kind": "qwen3_5", "linear_num_value_heads": 4, "linear_num_key_heads": 2},
    "qwen3.5, odd heads": {"kind": "qwen3_5", "linear_key_head_dim": 10, "linear_value_head_dim": 37},
    "qwen3.5 moe": KINDS["moe"] | KINDS["qwen3_5"] | {"shared_expert_intermediate_size": 48},
    "gemma3": {"kind": "gemma3", "query_pre_attn_scalar": 20},
    "gemma4": GEMMA4,
    "gemma4 moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
}
# One of each kind of cache, and of each way in which rows meet.
RUNNERS = {
    "qwen3": {"kind": "qwen3"},
    "quantized cache": {"kind": "qwen3", "kv_bits": 4},
    "windows and shared keys": GEMMA4 | {"sliding_window": 70},
    "convolution": {"kind": "lfm2"},
    "gated delta and experts": VARIANTS["qwen3.5 moe"] | {"shared_expert_intermediate_size": 64},
}


def fuse(module, kv_bits=None):
    accelerate(module)
    return fused_runner(module, kv_bits=kv_bits)


def read(runner, tokens, cache=None):
    return runner.run([Rows(tokens, cache or runner.new_cache(), tokens.size)]).logits


def tiny_runner(folder, kv_bits=None, **config):
    return fuse(load(make_model(folder, dtype=mx.bfloat16, **config), 8), kv_bits)


@pytest.fixture(scope="module", params=RUNNERS)
def runner(request, tmp_path_factory):
    return tiny_runner(tmp_path_factory.mktemp("model"), **RUNNERS[request.param])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fused_step_gives_the_logits_of_mlx_lm(tmp_path, variant):
    module, tokens = load(make_model(tmp_path, **VARIANTS[variant])), ids(70)
    expected = module(tokens[None])[0]
    assert error(read(fuse(module), tokens), expected) < 1e-4


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("bits", "least", "most"), [(8, 1e-4, 0.02), (4, 0.02, 0.3)])
def test_a_quantized_cache_moves_the_logits_as_little_as_its_bits_allow(tmp_path, bits, least, most):
    module = load(make_model(tmp_path, "qwen3", head_dim=96))
    assert least < error(read(fuse(module, bits), ids(70)), read(fuse(module), ids(70))) < most


@pytest.mark.parametrize("overrides", [{"kind": "mamba2"}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}])
def test_a_model_with_a_part_that_is_not_fused_has_no_fused_runner(tmp_path, overrides):
    assert fuse(load(make_model(tmp_path, **overrides))) is None


def test_taps_read_the_residual_stream_in_the_order_asked(tmp_path):
    module, tokens = load(make_model(tmp_path)), ids(9)
    streams = [module.model.embed_tokens(tokens[None])]
    for layer in module.layers:
        streams.append(layer(streams[-1], "causal"))
    expected = mx.concatenate([streams[2], module.model.norm(streams[2]), streams[0], streams[1]], axis=-1)[0]
    runner = fuse(module)
    output = runner.run([Rows(tokens, runner.new_cache(), 0)], [2, FINAL, 0, 1])
    assert output.logits is None
    assert error(output.features, expected) < 1e-5
    with pytest.raises(ValueError, match="no such layer"):
        runner.run([Rows(tokens, runner.new_cache(), 0)], [3])


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("step", [1, 5, 65])
def test_logits_do_not_depend_on_how_many_rows_run_together(runner, step):
    tokens, cache = ids(130), runner.new_cache()
    parts = [read(runner, part, cache) for part in tokens.reshape(-1, step)]
    assert mx.array_equal(mx.concatenate(parts), read(runner, tokens))


def test_sequences_in_one_pass_get_what_they_get_alone(runner):
    texts, caches = [ids(80, seed) for seed in range(3)], [runner.new_cache() for _ in range(3)]
    runner.run([Rows(texts[0][:62], caches[0], 0), Rows(texts[2][:79], caches[2], 0)])
    output = runner.run(
        [Rows(text[cache.length :], cache, n) for text, cache, n in zip(texts, caches, (3, 0, 1), strict=True)]
    )
    assert mx.array_equal(output.logits, mx.concatenate([read(runner, texts[0])[-3:], read(runner, texts[2])[-1:]]))


def test_a_pass_can_be_built_on_tokens_that_are_not_yet_known(runner):
    cache, tokens = runner.new_cache(), [ids(1)]
    for _ in range(6):
        tokens.append(read(runner, tokens[-1], cache).argmax(-1))
    tokens = mx.concatenate([token.astype(mx.int32) for token in tokens])
    assert mx.array_equal(read(runner, tokens[:-1]).argmax(-1), tokens[1:])


def test_a_token_outside_the_vocabulary_gives_nan(runner):
    assert mx.isnan(read(runner, mx.array([-1]))).all()
    assert mx.isnan(read(runner, mx.array([288]))).all()


ACTIONS = ["run", "run", "draft", "mark", "undo", "fork", "export", "eval"]
STEPS = st.tuples(st.sampled_from(ACTIONS), st.integers(0, 9), st.integers(1, 130))


@settings(max_examples=25)
@given(st.lists(STEPS, min_size=6, max_size=20))
def test_passes_rollbacks_forks_and_exports_are_right_in_whatever_order_they_are_evaluated(runner, steps):
    live, results, exports = [(runner.new_cache(), [], [])], [], []
    for seed, (action, which, count) in enumerate(steps):
        cache, tokens, marks = live[which % len(live)]
        if action == "run":
            tokens += ids(count, seed).tolist()
            results.append((read(runner, mx.array(tokens[-count:]), cache), tokens.copy()))
        elif action == "draft":
            mark, draft, kept = cache.mark(brief=True), ids(count % 20 + 2, seed), which % 3
            results.append((read(runner, draft, cache), tokens + draft.tolist()))
            cache.restore(mark, kept)
            tokens += draft.tolist()[:kept]
        elif action == "mark":
            marks.append(cache.mark())
        elif action == "undo" and (marks or cache.trimmable):
            mark = Mark(max(0, len(tokens) - count)) if cache.trimmable else marks.pop()
            del tokens[mark.length :]
            cache.restore(mark)
        elif action == "fork":
            live.append((cache.fork(), tokens.copy(), marks.copy()))
        elif action == "export":
            exports.append((cache.export(), tokens.copy()))
        else:
            mx.eval(cache.arrays())
    mx.eval([cache.arrays() for cache, _, _ in live])
    for arrays, tokens in exports:
        live.append((runner.new_cache(), tokens, []))
        live[-1][0].load(arrays, len(tokens))
    results += [(read(runner, mx.array([7]), cache), [*tokens, 7]) for cache, tokens, _ in live]
    for logits, tokens in reversed(results):
        assert mx.array_equal(logits, read(runner, mx.array(tokens))[-len(logits) :])


def test_a_window_keeps_only_its_latest_pages(tmp_path):
    runner = tiny_runner(tmp_path, kind="gemma3")
    cache = runner.new_cache()
    for part in ids(640).reshape(10, 64):
        read(runner, part, cache)
    assert [name for name in cache.export() if not name.startswith("page1.")] == ["page.9"]
    assert len(cache.arrays()) < 10 + 5


def test_an_export_is_16_bits_without_spare_room_and_only_fits_its_own_length(tmp_path):
    runner = tiny_runner(tmp_path, kind="qwen3")
    cache = runner.new_cache()
    read(runner, ids(70), cache)
    arrays = cache.export()
    assert {name: (x.shape, x.dtype) for name, x in arrays.items()} == {
        "page.0": ((2, 2, 1, 64, 32), mx.float16),
        "page.1": ((2, 2, 1, 6, 32), mx.float16),
    }
    for length in (69, 71, 200):
        with pytest.raises(ValueError, match="does not fit"):
            runner.new_cache().load(arrays, length)


def test_results_do_not_depend_on_the_number_of_threads_and_the_threads_then_sleep(tmp_path):
    program = """
import hashlib, sys, time
import numpy as np
from tests.models.test_fused import Path, fuse, ids, load, read
logits = np.array(read(fuse(load(Path(sys.argv[1]), 8)), ids(150)))
time.sleep(0.05)
start = time.process_time()
time.sleep(0.2)
print(hashlib.sha256(logits).hexdigest(), time.process_time() - start < 0.05)
"""
    command = [sys.executable, "-c", program, make_model(tmp_path, intermediate_size=512)]
    one, five = (
        subprocess.check_output(
            command, env=os.environ | {"EDGESPEC_THREADS": n}, cwd=Path(__file__).parents[2], text=True
        )
        for n in "15"
    )
    assert one == five
    assert five.endswith("True\n")


@pytest.mark.real
def test_a_real_model_is_within_a_kl_of_a_hundredth_of_the_same_weights_in_float():
    folder = fetch(SMOL)
    text = "The tide rises twice a day because the Moon pulls on the near side of the Earth more than on the far side."
    tokens = mx.array(Tokenizer(folder).encode(text))
    module, plain = load(folder, 8), load(folder)
    for (_, layer), (_, target) in zip(module.named_modules(), plain.named_modules(), strict=True):
        if "scales" in layer:
            scales, biases = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
            target.weight = mx.dequantize(layer.weight, scales, biases, layer.group_size, layer.bits)
    plain.set_dtype(mx.float32)
    expected = read(fuse(plain), tokens)  # which the tests above hold to mlx-lm's, and is far quicker
    assert mean_kl(expected, read(fuse(module), tokens)) < 0.01
    with native_ops():
        assert mean_kl(expected, module(tokens[None])[0]) < 0.01
