"""gpt-oss, under llama.cpp's names or Ollama's."""

from edgespec.models.loading.gguf.architectures import rope
from edgespec.models.loading.gguf.architectures.decoder import Decoder, layer_types
from edgespec.models.loading.gguf.architectures.sources import Config, Sources


def gpt_oss(sources: Sources) -> Config:
    """Every projection has a bias, and every head a sink."""
    metadata, model = sources.metadata, Decoder(sources)
    heads, experts = model.heads(), model.experts()
    metadata.require("feed_forward_length", experts.width)
    for block in model.blocks():
        second = block.either("post_attention_norm", "ffn_norm")
        block.norms({"input_layernorm": "attn_norm", "post_attention_layernorm": second})
        block.attention(heads, biased="qkvo")
        block.small("self_attn.sinks", block.either("attn_sinks.weight", "attn_sinks"), heads.queries)
        block.experts("mlp.router", "mlp.experts", experts, bias=True, interleaved=True)
    theta, scaling = rope.base(metadata), rope.scaling(metadata, model.context, default="yarn")
    metadata.require("rope.freq_base_swa", theta)
    if scaling and scaling["type"] == "yarn":  # older files do not say it, and it was trained so
        scaling["truncate"] = metadata.flag("rope.scaling.yarn_truncate", False)
    sliding = metadata.pattern("attention.sliding_window_pattern", model.layers, period=2)
    own = {
        "intermediate_size": experts.width,
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
        "sliding_window": metadata.count("attention.sliding_window"),
        "layer_types": layer_types(metadata, sliding),
        "rope_theta": theta,
        "rope_scaling": scaling,
    }
    return model.config("gpt_oss", heads) | model.ends(tied=False) | own
