"""LFM2, with and without experts."""

from edgespec.models.loading.gguf.architectures import rope
from edgespec.models.loading.gguf.architectures.decoder import Decoder
from edgespec.models.loading.gguf.architectures.sources import Config, Sources


def lfm2(sources: Sources) -> Config:
    """Every layer has an MLP."""
    model = Decoder(sources)
    width = _mlp_width(sources)
    for block in model.blocks():
        block.mlp("feed_forward", width, parts=("w1", "w3", "w2"))
    unadjusted = {"block_auto_adjust_ff_dim": False, "block_multiple_of": 1, "block_ffn_dim_multiplier": 1.0}
    return _mixers(sources, model, "lfm2") | {"block_dim": model.hidden, "block_ff_dim": width, **unadjusted}


def lfm2_moe(sources: Sources) -> Config:
    """The first layers have an MLP, and the others experts."""
    model = Decoder(sources)
    experts = model.experts("sigmoid")
    dense = sources.metadata.count("leading_dense_block_count", 0, least=0, most=model.layers)
    width = _mlp_width(sources) if dense else sources.metadata.count("feed_forward_length", experts.width)
    for block in model.blocks():
        if block.number < dense:
            block.mlp("feed_forward", width)
        else:
            block.experts("feed_forward.gate", "feed_forward.switch_mlp", experts)
            block.small("feed_forward.expert_bias", "exp_probs_b.bias", experts.count)
    return _mixers(sources, model, "lfm2_moe") | {
        "intermediate_size": width,
        "num_dense_layers": dense,
        "num_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
        "moe_intermediate_size": experts.width,
        "norm_topk_prob": True,
        "use_expert_bias": True,
    }


def _mlp_width(sources: Sources) -> int:
    sources.metadata.ignore("feed_forward_length")  # which some of Ollama's files give as it was before it was adjusted
    return sources.size("blk.0.ffn_down.weight", -1)


def _mixers(sources: Sources, model: Decoder, model_type: str) -> Config:
    """All but the MLPs. A layer with no key heads has a convolution in place of attention."""
    keys, taps = model.key_heads(least=0), sources.metadata.count("shortconv.l_cache", least=2)
    heads, hidden = model.heads(keys), model.hidden
    model.require_even_split(heads)
    if all(keys):
        raise sources.metadata.unsupported("no convolution")
    for block in model.blocks():
        block.norms({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"})
        if keys[block.number]:
            block.attention(heads, output="out_proj")
            block.norms({"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"}, heads.width)
        else:
            block.linear("conv.in_proj", "shortconv.in_proj", 3 * hidden, hidden)
            block.linear("conv.out_proj", "shortconv.out_proj", hidden, hidden)
            block.small("conv.conv.weight", "shortconv.conv.weight", hidden, taps, 1)
    config = model.config(model_type, heads)
    own = {
        "norm_eps": config.pop("rms_norm_eps"),
        "layer_types": ["full_attention" if count else "conv" for count in keys],
        "conv_L_cache": taps,
        "conv_bias": False,
    }
    return config | model.ends("embedding_norm", tied=True) | rope.scaled(sources.metadata, model.context) | own
