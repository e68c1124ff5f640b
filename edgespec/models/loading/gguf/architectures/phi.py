"""Phi-3, Phi-3.5 and Phi-4."""

import math

from edgespec.models.loading.gguf.architectures import rope
from edgespec.models.loading.gguf.architectures.decoder import NORMS, Decoder
from edgespec.models.loading.gguf.architectures.sources import Config, Sources

_FACTORS = ("rope_factors_short.weight", "rope_factors_long.weight")


def phi3(sources: Sources) -> Config:
    """Its projections are joined, in the file as in mlx-lm's module."""
    metadata, model = sources.metadata, Decoder(sources)
    heads, width = model.heads(partial_rope=True), metadata.count("feed_forward_length")
    model.require_even_split(heads)
    for block in model.blocks():
        block.norms(NORMS)
        block.linear("self_attn.qkv_proj", "attn_qkv", (heads.queries + 2 * heads.keys) * heads.width, model.hidden)
        block.linear("self_attn.o_proj", "attn_output", model.hidden, heads.queries * heads.width)
        block.linear("mlp.gate_up_proj", "ffn_up", 2 * width, model.hidden)
        block.linear("mlp.down_proj", "ffn_down", model.hidden, width)
    rotated, share = rope.rotated_width(metadata, heads.width)
    own = {
        "intermediate_size": width,
        "partial_rotary_factor": share,
        "sliding_window": metadata.count("attention.sliding_window", 0, least=0) or None,
    }
    rope_keys = (
        _longrope(sources, model.context, rotated) if _FACTORS[0] in sources else _unscaled(sources, model.context)
    )
    return model.config("phi3", heads) | model.ends() | own | rope_keys


def _unscaled(sources: Sources, context: int) -> Config:
    if scaling := rope.scaling(sources.metadata, context):
        raise sources.metadata.unsupported(f"RoPE with {scaling['type']} scaling")
    return {"rope_theta": rope.base(sources.metadata)}


def _longrope(sources: Sources, context: int, rotated: int) -> Config:
    metadata = sources.metadata
    original = max(rope.original_context(metadata, context), 2)
    metadata.require("rope.scaling.attn_factor", math.sqrt(1 + math.log(max(context / original, 1), original)))
    if metadata.get("rope.scaling.type", "longrope") != "longrope":
        raise metadata.unsupported("RoPE that is scaled twice")
    short, long = (sources.factors(name, rotated // 2) for name in _FACTORS)
    return {
        "rope_theta": rope.base(metadata),
        "rope_scaling": rope.longrope(short, long, original),
        "original_max_position_embeddings": original,
    }
