"""Puts a tiny random model of each family through llama.cpp's converter, and records Transformers' logits for it.

Run it from the project's root, where PyTorch and Transformers are installed:

    python -m tests.oracle.make.gguf_families LLAMA_CPP_SOURCE FOLDER_FOR_THE_SAFETENSORS [CASE...]

The files are kept as the converter wrote them, with no vocabulary. A matrix has two values, so that they pack small.
"""

import json
import lzma
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "fixtures" / "gguf"
TOKENS, KEPT_LOGITS, VOCABULARY = 24, 12, 288
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rope(kind="default", theta=300.0, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **keys}}


COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-2,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 257,
    **rope(),
}
WIDE_HEADS = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
DEEP = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5 = {
    **WIDE_HEADS,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,  # a larger one would mute the linear attention
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    **rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
GEMMA4 = {
    **DEEP,
    "global_head_dim": 32,
    "sliding_window": 8,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
LFM2 = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "norm_eps": 1e-2}
LONGROPE = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0]}

# The class of each, and its config. `joined` asks the converter to join what it can.
CASES = {
    "llama3": ("Llama", WIDE_HEADS | rope("llama3", 5e5, **LLAMA3, original_max_position_embeddings=8192)),
    "llama-factors": ("Llama", WIDE_HEADS | rope("llama3", **LLAMA3, original_max_position_embeddings=64)),
    "llama-biased": (
        "Llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "joined": True}
        | rope("linear", factor=2.0),
    ),
    "mistral": ("Mistral", WIDE_HEADS | {"sliding_window": None} | rope("yarn", **YARN, attention_factor=1.3)),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2} | rope("linear", factor=2.0)),
    "ministral3": (
        "Ministral3",
        WIDE_HEADS
        | rope("yarn", factor=16.0, original_max_position_embeddings=16, beta_fast=32.0, beta_slow=1.0)
        | {"more_rope": {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    ),
    "smollm3": ("SmolLM3", DEEP | {"num_hidden_layers": 4}),
    "qwen2": ("Qwen2", rope("yarn", **YARN, beta_fast=8.0, beta_slow=2.0)),
    "qwen3": ("Qwen3", WIDE_HEADS | {"tie_word_embeddings": False} | rope("yarn", **YARN, attn_factor=0.878)),
    "qwen3_moe": ("Qwen3Moe", WIDE_HEADS | EXPERTS | {"norm_topk_prob": True} | rope("yarn", **YARN)),
    "qwen3_5": ("Qwen3_5", QWEN3_5 | {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe": ("Qwen3_5Moe", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64, "joined": True}),
    "gemma3": (
        "Gemma3",
        DEEP
        | {"hidden_size": 64, "num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
            }
        },
    ),
    "gemma4": (
        "Gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": SLIDING_AND_FULL * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4_moe": (
        "Gemma4",
        GEMMA4
        | {"num_hidden_layers": 2, "layer_types": SLIDING_AND_FULL, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "lfm2": (
        "Lfm2",
        LFM2 | {"intermediate_size": 80, "block_multiple_of": 32, "block_auto_adjust_ff_dim": True, "block_dim": 64},
    ),
    "lfm2_moe": ("Lfm2Moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "intermediate_size": 64} | rope("yarn", **YARN)),
    "phi3": (
        "Phi3",
        {"original_max_position_embeddings": 16} | rope("longrope", partial_rotary_factor=0.75, **LONGROPE),
    ),
    "phi3_short": (  # whose text is within the short factors' length
        "Phi3",
        {"original_max_position_embeddings": 32} | rope("longrope", partial_rotary_factor=0.75, **LONGROPE),
    ),
    "phi4": ("Phi3", {"original_max_position_embeddings": 256, "tie_word_embeddings": False}),
    "gpt_oss": (
        "GptOss",
        WIDE_HEADS
        | {"num_hidden_layers": 2, "sliding_window": 8, "tie_word_embeddings": False}
        | {"num_local_experts": 3, "num_experts_per_tok": 2}
        | rope("yarn", **YARN, beta_fast=8.0, beta_slow=1.0, truncate=False),
    ),
}


def random_model(family, keys):
    keys["rope_parameters"] = json.loads(json.dumps(keys["rope_parameters"])) | keys.pop("more_rope", {})
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**keys, attn_implementation="eager")).eval()
    buffers = [each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "expert_bias"))]
    for name, values in [*model.named_parameters(), *buffers]:
        if values.ndim > 1 and not name.endswith("bias"):
            values.copy_((torch.randint(2, values.shape) - 0.5) / 4)
        else:  # a norm starts at 1, or at 0 if it adds 1 itself
            values.copy_(float((values == 1).all()) + torch.randint(-4, 5, values.shape) / 8)
    return model


def as_mxfp4(model):
    """Gives the experts values that MXFP4 holds, and returns them as gpt-oss is published."""
    packed = {}
    for name, values in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = values.shape
            codes = torch.tensor([1, 6, 11, 13])[torch.randint(4, (experts, outputs, inputs // 32, 32))]
            exponents = torch.randint(-5, -3, codes.shape[:-1])
            values.copy_((FP4[codes] * 2.0 ** exponents[..., None]).flatten(-2).mT)
            packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
            packed[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    return packed


def prediction_head(weights, hidden):
    """Qwen 3.5's, which Transformers does not save. Its layer is a copy of the model's last."""
    layer = {f"mtp.layers.0.{name.split('.1.')[1]}": each.clone() for name, each in weights.items() if ".1." in name}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    own = {f"mtp.{name}.weight": torch.zeros(hidden) for name in norms}
    return layer | own | {"mtp.fc.weight": torch.zeros(hidden, 2 * hidden)}


def save(model, folder, packed):
    model.save_pretrained(folder)
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    if packed:
        weights = {name: each for name, each in weights.items() if f"{name}_blocks" not in packed} | packed
        config["quantization_config"] = {"quant_method": "mxfp4"}
    if config.get("mtp_num_hidden_layers"):
        weights |= prediction_head(weights, config["hidden_size"])
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}  # Gemma's converter counts it
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


def convert(folder, joined):
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    converter_class = conversion.get_model_class(config["architectures"][0])
    if config["model_type"].startswith("qwen3_5"):
        converter_class.no_mtp = not config.get("mtp_num_hidden_layers")
    file = folder.with_suffix(".gguf")
    options = {"fuse_qkv": joined, "fuse_gate_up_exps": joined, "model_name": "tiny", "eager": True}
    converter = converter_class(folder, gguf.LlamaFileType.ALL_F32, file, **options)
    getattr(converter, "impl", converter).set_vocab = lambda: None
    converter.write()
    return file.read_bytes()


@torch.no_grad()
def main(source, scratch, *names):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    FIXTURES.mkdir(exist_ok=True)
    tokens = np.random.default_rng(0).integers(256, size=TOKENS)
    recorded = dict(np.load(FIXTURES / "logits.npz")) if names else {"tokens": tokens}
    for name in names or CASES:
        torch.manual_seed(0)
        family, keys = CASES[name][0], COMMON | CASES[name][1]
        joined = keys.pop("joined", False)
        model = random_model(family, keys)
        packed = as_mxfp4(model) if family == "GptOss" else {}
        recorded[name] = model(torch.tensor(tokens)[None]).logits[0, :, :KEPT_LOGITS].numpy()
        save(model, Path(scratch, name), packed)
        content = convert(Path(scratch, name), joined)
        (FIXTURES / f"{name}.gguf.xz").write_bytes(lzma.compress(content, preset=lzma.PRESET_EXTREME | 6))
    np.savez(FIXTURES / "logits.npz", **recorded)


if __name__ == "__main__":
    main(*sys.argv[1:])
