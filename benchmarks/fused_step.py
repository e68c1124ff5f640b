"""Plain decoding in the fused step, with random 8-bit weights of real sizes.

python benchmarks/fused_step.py families [NAME ...]    bytes of weights a second, against Llama's
python benchmarks/fused_step.py cache [NAME]           a cache of 8 and of 4 bits, against one of 16
"""

import importlib
import itertools
import sys
import time
from statistics import median

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map

from edgespec.models.patches.native_ops import accelerate
from edgespec.models.protocols import Cache, Rows, Runner
from edgespec.models.runners.fused import fused_runner

TURNS, STEPS = 12, 3  # each side takes a few steps in turn, since the machine's speed drifts
USUAL = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 32768, "tie_word_embeddings": True}


def sizes(hidden: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict:
    return USUAL | {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }


FAMILIES = {
    "llama": sizes(2048, 8192, 24, 32, 32, 49152),  # SmolLM2-1.7B
    "smollm3": sizes(2048, 11008, 36, 16, 4, 128256),  # 3B
    "qwen3_5": sizes(2048, 6144, 24, 8, 2, 248320)  # 2B
    | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gemma3_text": sizes(1152, 6912, 26, 4, 1, 262144),  # 1B
    "gemma4_text": sizes(1536, 6144, 35, 8, 1, 262144),  # E2B
    "lfm2": sizes(2048, 8192, 16, 32, 8, 65536)  # 1.2B
    | {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
    | {"block_dim": 2048, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": False},
    "qwen3_moe": sizes(2048, 6144, 8, 32, 4, 151936 // 6)  # a sixth of 30B-A3B's layers, and so of its vocabulary
    | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True},
}


def random_model(name: str) -> tuple[nn.Module, float]:
    """The model, and the bytes of weights that it reads for a token."""
    family, config = importlib.import_module(f"mlx_lm.models.{name}"), FAMILIES[name]
    module = family.Model(family.ModelArgs.from_dict(config | {"model_type": name}))
    module.sanitize({})  # which tells Gemma 3 that its head is its embedding
    nn.quantize(module, group_size=64, bits=8)  # lazy, and never evaluated
    module.update(tree_map(lambda array: mx.full(array.shape, 1, mx.bfloat16), module.parameters()))
    noise, read = np.random.default_rng(0).integers(2**32, size=2**24 + 1, dtype=np.uint32), 0.0
    starts = itertools.count()  # so that no two matrices are alike
    for path, layer in module.named_modules():
        if "scales" in layer:
            layer.weight = mx.array(np.resize(noise[next(starts) :][: layer.weight.size], layer.weight.shape))
            layer.scales = mx.full(layer.scales.shape, 2**-12, mx.bfloat16)
            layer.biases = mx.full(layer.scales.shape, -127.5 * 2**-12, mx.bfloat16)
            share = config["num_experts_per_tok"] / config["num_experts"] if layer.weight.ndim == 3 else 1
            if not path.endswith("embed_tokens_per_layer"):  # only one row of that is read
                read += share * (layer.weight.nbytes + 2 * layer.scales.nbytes)
            accelerate(layer)
    accelerate(module)
    return module, read


def filled(runner: Runner, length: int) -> Cache:
    """A cache that repeats the page of one real pass, since reading that many tokens would take minutes."""
    cache = runner.new_cache()
    runner.run([Rows(mx.arange(64), cache, 0)])
    if length > 64:
        page, cache = cache.export()["page.0"], runner.new_cache()
        cache.load({f"page.{number}": mx.array(np.array(page)) for number in range(length // 64)}, length)
    mx.eval(cache.arrays())
    return cache


def step_seconds(runners: list[Runner], context: int = 64) -> list[list[float]]:
    """For each runner, the median step of each turn."""
    caches, turns = [filled(runner, context) for runner in runners], [[] for _ in runners]
    for _ in range(TURNS):
        for runner, cache, own in zip(runners, caches, turns, strict=True):
            seconds = []
            for _ in range(STEPS):
                start = time.perf_counter()
                mx.eval(runner.run([Rows(mx.array([cache.length]), cache, 1)]).logits)
                seconds.append(time.perf_counter() - start)
            own.append(median(seconds))
    return turns


def speed_ratio(seconds: list[float], reference: list[float]) -> float:
    return median(theirs / ours for ours, theirs in zip(seconds, reference, strict=True))


def families(*names: str) -> None:
    llama, llama_bytes = random_model("llama")
    for name in names or list(FAMILIES)[1:]:
        module, read = random_model(name)
        reference, seconds = step_seconds([fused_runner(llama), fused_runner(module)])
        ratio = speed_ratio(seconds, reference) * read / llama_bytes
        rate = f"{1 / median(seconds):.1f} tokens/s, {read / median(seconds) / 1e9:.1f} GB/s"
        print(f"{name:12} {read / 1e9:.2f} GB a token, {rate}, {ratio:.2f} of Llama's", flush=True)


def cache(name: str = "llama") -> None:
    module, _ = random_model(name)
    for context in (64, 4032):
        plain, *quantized = step_seconds([fused_runner(module, kv_bits=bits) for bits in (None, 8, 4)], context)
        eight, four = (speed_ratio(seconds, plain) for seconds in quantized)
        print(f"{context} tokens: {1 / median(plain):.1f} tokens/s; 8 bits {eight:.2f} times that, 4 bits {four:.2f}")


if __name__ == "__main__":
    {"families": families, "cache": cache}[sys.argv[1]](*sys.argv[2:])
