"""Qwen 2.5, 3 and 3.5, with and without experts."""

from dataclasses import dataclass

import numpy as np

from edgespec.models.loading.gguf.architectures import rope
from edgespec.models.loading.gguf.architectures.decoder import MOST_HEAD_WIDTH, MOST_HEADS, NORMS, Block, Decoder
from edgespec.models.loading.gguf.architectures.metadata import Metadata
from edgespec.models.loading.gguf.architectures.sources import Config, Sources

# How the frequencies are shared among a picture's axes. All the axes of a text's token have the same position.
_SECTIONS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections", "rope.mrope_interleaved")


def qwen2(sources: Sources) -> Config:
    """Qwen 2 and 2.5."""
    model = Decoder(sources)
    heads = model.heads()
    model.require_even_split(heads)
    for block in model.blocks():
        block.norms(NORMS)
        block.attention(heads, biased="qkv")
    return (
        model.config("qwen2", heads)
        | model.ends()
        | rope.scaled(sources.metadata, model.context)
        | _dense(sources, model)
    )


def qwen3(sources: Sources) -> Config:
    """Qwen 3, with or without experts."""
    model = Decoder(sources)
    heads = model.heads()
    for block in model.blocks():
        block.norms(NORMS)
        block.attention(heads)
        block.head_norms(heads)
    if sources.metadata.architecture == "qwen3moe":
        own = model.config("qwen3_moe", heads) | rope.scaled(sources.metadata, model.context) | _sparse(sources, model)
    else:
        own = model.config("qwen3", heads) | rope.scaled(sources.metadata, model.context) | _dense(sources, model)
    return own | model.ends()


def qwen3_5(sources: Sources) -> Config:
    """Qwen 3.5, with or without experts. Its norms have their 1 added, in the file as in mlx-lm's module."""
    metadata, model = sources.metadata, Decoder(sources, "language_model.")
    keys = model.key_heads(least=0)
    heads, delta = model.heads(keys, partial_rope=True), _GatedDelta.read(metadata)
    period = metadata.count("full_attention_interval", 4)
    recurrent = metadata.pattern("attention.recurrent_layers", model.layers, period)
    if 0 in keys:  # as Ollama marks them
        recurrent = [not count for count in keys]
    for block in model.blocks():
        block.norms(NORMS | {"post_attention_layernorm": "post_attention_norm"})
        if recurrent[block.number]:
            delta.place(block)
        else:
            block.attention(heads, gated=True)
            block.head_norms(heads)
    metadata.ignore(*_SECTIONS)
    parameters = (rope.scaling(metadata, model.context) or {"type": "default"}) | {
        "rope_theta": rope.base(metadata),
        "partial_rotary_factor": rope.rotated_width(metadata, heads.width)[1],
    }
    if metadata.architecture == "qwen35moe":
        own = model.config("qwen3_5_moe", heads) | _sparse(sources, model) | _shared_expert(sources, model)
    else:
        own = model.config("qwen3_5", heads) | _dense(sources, model)
    own |= {"full_attention_interval": metadata.period(recurrent), "rope_parameters": parameters}
    return own | delta.config() | model.ends()


def _dense(sources: Sources, model: Decoder) -> Config:
    width = sources.metadata.count("feed_forward_length")
    for block in model.blocks():
        block.mlp("mlp", width)
    return {"intermediate_size": width}


def _sparse(sources: Sources, model: Decoder) -> Config:
    experts = model.experts()
    sources.metadata.ignore("feed_forward_length")  # of dense layers, and it has none
    for block in model.blocks():
        block.experts("mlp.gate", "mlp.switch_mlp", experts)
    return {
        "num_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
        "moe_intermediate_size": experts.width,
        "intermediate_size": experts.width,
        "norm_topk_prob": sources.metadata.flag("norm_top_k_prob", True),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _shared_expert(sources: Sources, model: Decoder) -> Config:
    width = sources.metadata.count("expert_shared_feed_forward_length", sources.size("blk.0.ffn_down_shexp.weight", -1))
    for block in model.blocks():
        block.mlp("mlp.shared_expert", width, suffix="_shexp")
        block.small("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", 1, model.hidden)
    return {"shared_expert_intermediate_size": width}


@dataclass(frozen=True)
class _GatedDelta:
    """The sizes of linear attention."""

    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    taps: int
    tiled: bool  # the file has each key head's first value head, then their second. mlx-lm has a key head's together

    @classmethod
    def read(cls, metadata: Metadata) -> "_GatedDelta":
        keys, values = (metadata.count(f"ssm.{key}", most=MOST_HEADS) for key in ("group_count", "time_step_rank"))
        inner = metadata.count("ssm.inner_size", most=values * MOST_HEAD_WIDTH)
        if values % keys or inner % values:
            raise metadata.damaged(f"it cannot have {keys} key heads and {values} value heads in a width of {inner}")
        width, taps = metadata.count("ssm.state_size", most=MOST_HEAD_WIDTH), metadata.count("ssm.conv_kernel", least=2)
        return cls(keys, width, values, inner // values, taps, metadata.flag("ssm.v_head_reordered", True))

    def config(self) -> Config:
        return {
            "linear_num_key_heads": self.key_heads,
            "linear_key_head_dim": self.key_width,
            "linear_num_value_heads": self.value_heads,
            "linear_value_head_dim": self.value_width,
            "linear_conv_kernel_dim": self.taps,
        }

    def place(self, block: Block) -> None:
        heads = np.arange(self.value_heads)
        if self.tiled:
            heads = heads.reshape(-1, self.key_heads).T.ravel()
        values = (heads[:, None] * self.value_width + np.arange(self.value_width)).ravel()
        first_value = 2 * self.key_heads * self.key_width
        channels = np.concatenate([np.arange(first_value), first_value + values])
        block.split("attn_qkv_gate", {"attn_qkv": channels.size, "attn_gate": values.size})
        block.split("ssm_beta_alpha", {"ssm_beta": heads.size, "ssm_alpha": heads.size})
        inputs = {"qkv": "attn_qkv", "z": "attn_gate", "b": "ssm_beta", "a": "ssm_alpha"}
        for (path, name), rows in zip(inputs.items(), (channels, values, heads, heads), strict=True):
            block.linear(f"linear_attn.in_proj_{path}", name, rows.size, block.hidden, rows=rows)
        block.linear("linear_attn.out_proj", "ssm_out", block.hidden, values.size, columns=values)
        block.norms({"linear_attn.norm": "ssm_norm"}, self.value_width)
        taps = channels.size, self.taps, 1
        block.small("linear_attn.conv1d.weight", "ssm_conv1d.weight", *taps, undo=lambda each: each[channels])
        block.small("linear_attn.dt_bias", block.either("ssm_dt.bias", "ssm_dt"), heads.size, undo=lambda dt: dt[heads])
        block.small("linear_attn.A_log", "ssm_a", heads.size, undo=lambda rates: _logarithm(-rates[heads]))


def _logarithm(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, np.finfo(np.float32).tiny))
