"""Tiny random models of each cache kind, written as folders that mlx-lm loads."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Ids 0 to 255 are bytes. These follow, and the logits are padded to WIDTH.
SPECIAL = ["<|im_start|>", "<|im_end|>"]
START, END = 256, 257
WIDTH = 288
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "vocab_size": WIDTH,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
KINDS = {
    "llama": {"model_type": "llama"},
    "qwen3": {"model_type": "qwen3"},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 8,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 32,
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "mamba2": {
        "model_type": "mamba2",
        "num_heads": 4,
        "state_size": 32,
        "layer_norm_epsilon": 1e-5,
        "conv_kernel": 4,
        "n_groups": 1,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.001, 100.0],
        "time_step_rank": "auto",
    },
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


def make_model(folder, kind="llama", seed=0, dtype=mx.float32, **overrides):
    return write_model(folder, _COMMON | KINDS[kind] | overrides, seed, dtype)


def write_model(folder, config, seed=0, dtype=mx.float32):
    """Every weight is random, norms included, and large enough that each layer moves the logits."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    family = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = family.Model(family.ModelArgs.from_dict(json.loads(json.dumps(config))))
    parameters = tree_flatten(model.parameters())
    weights = {}
    for key, (name, value) in zip(mx.random.split(mx.random.key(seed), len(parameters)), parameters, strict=True):
        noise = mx.random.normal(value.shape, key=key)
        if value.dtype == mx.uint32:  # packed
            weights[name] = noise.view(mx.uint32)
        elif name.endswith(".signs"):
            weights[name] = mx.sign(noise)
        elif value.ndim <= 1:
            weights[name] = 0.2 * noise + ("norm" in name)
        else:
            weights[name] = noise * 1.5 / (value.shape[1] if "conv" in name else value.shape[-1]) ** 0.5
    stored = {name: each if each.dtype == mx.uint32 else each.astype(dtype) for name, each in weights.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), stored)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def byte_spellings():
    """The character by which a byte-level vocabulary spells each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


def write_tokenizer(folder, template=TEMPLATE, special=SPECIAL):
    """A byte's id is its value, so `list(text.encode())` are the ids of plain text."""
    table = {spelling: byte for byte, spelling in enumerate(byte_spellings())}
    tokenizer = Tokenizer(models.BPE(table, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[1], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def with_longrope(folder, family, short, long, **keys):
    """`short` and `long` each give a set of factors and PhiMoE's gain. The short ones are for 32 tokens."""
    scaling = {"type": "longrope", "original_max_position_embeddings": 32}
    for name, value in (("short", short), ("long", long)):
        scaling |= {f"{name}_factor": np.linspace(1, value, 16).tolist(), f"{name}_mscale": 1 + value / 10}
    sizes = {"original_max_position_embeddings": 32, "max_position_embeddings": 256, "num_local_experts": 4}
    return make_model(folder, model_type=family, rope_scaling=scaling, **sizes, **keys)
