"""Makes the targets that drafters share: `dense`, a Qwen3; `hybrid`, a Qwen3.5 with recurrent layers; and `lfm2`.

Needs transformers 5.15.0.
"""

import torch
from common import END, HIDDEN, VOCABULARY, randomize_target, read_texts, save_target
from transformers import (
    Lfm2Config,
    Lfm2ForCausalLM,
    Qwen3_5ForCausalLM,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3ForCausalLM,
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}


def dense():
    return randomize_target(Qwen3ForCausalLM(Qwen3Config(**SIZES)), seed=1)


def hybrid():
    torch.manual_seed(0)  # the decay rates start at random
    config = Qwen3_5TextConfig(
        **SIZES,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        },
    )
    return randomize_target(Qwen3_5ForCausalLM(config), seed=2)


def lfm2():
    options = {"layer_types": ["conv", "full_attention"] * 2, "tie_word_embeddings": True}
    return randomize_target(Lfm2ForCausalLM(Lfm2Config(**SIZES | options, block_auto_adjust_ff_dim=False)), seed=7)


def all_texts():
    return read_texts("dense", dense()) + read_texts("hybrid", hybrid())


if __name__ == "__main__":
    save_target("dense", dense())
    save_target("hybrid", hybrid(), model_type="qwen3_5", full_attention_interval=2)
    save_target("lfm2", lfm2(), block_dim=HIDDEN)
