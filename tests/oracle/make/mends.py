"""Records Transformers' logits for a tiny random model of each family whose definition in mlx-lm is mended.

Run it from the project's root, where PyTorch and Transformers are installed: python -m tests.oracle.make.mends
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 1}
EXPERTS = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 65536}
LONGROPE = {"type": "longrope", "original_max_position_embeddings": 32, "short_mscale": 1.2, "long_mscale": 1.9}
FACTORS = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(1, 9, 8).tolist()}
CASES = {
    "ernie4_5_moe": LLAMA
    | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "moe_num_shared_experts": 0}
    | {"moe_layer_start_index": 0},
    "falcon_h1": LLAMA
    | {"head_dim": 16, "key_multiplier": 0.39, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    | {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_n_groups": 2},
    "gemma": LLAMA | {"head_dim": 16},
    "glm": LLAMA | {"head_dim": 16},
    "gpt_bigcode": {"n_inner": 32},
    "gpt_neox": {"intermediate_size": 128},
    "jamba": LLAMA
    | {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3}
    | {"mamba_expand": 1, "use_mamba_kernels": False},
    "mamba2": {"expand": 1, "intermediate_size": 32, "num_heads": 2, "head_dim": 16, "state_size": 32, "n_groups": 2},
    "minicpm3": LLAMA
    | {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "dim_model_base": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "phimoe": LLAMA
    | {"num_local_experts": 3, "attention_bias": True, "lm_head_bias": True, "rope_scaling": LONGROPE | FACTORS},
    "solar_open": LLAMA | EXPERTS | {"head_dim": 16, "first_k_dense_replace": 0, "rope_scaling": YARN},
    "starcoder2": LLAMA,
}
OLDER_KEYS = {  # which its published configs have
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.25},
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 32768}},
    "solar_open": {"partial_rotary_factor": 1.0},
}


def recorded(family: str, keys: dict) -> dict[str, np.ndarray]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | IDS | keys)).eval()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for weights in model.parameters():  # in eighths, so that they pack small
            weights.copy_(torch.randint_like(weights, -2, 3) / 8 + (weights if weights.ndim == 1 else 0))
        logits = model(torch.arange(16)[None], use_cache=False).logits[0].numpy()
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text()) | OLDER_KEYS.get(family, {})
        return load_file(Path(folder, "model.safetensors")) | {"config": np.array(json.dumps(config)), "logits": logits}


if __name__ == "__main__":
    arrays = {f"{name}/{key}": each for name, keys in CASES.items() for key, each in recorded(name, keys).items()}
    np.savez_compressed(Path(__file__).parents[1] / "fixtures" / "mends.npz", **arrays)
