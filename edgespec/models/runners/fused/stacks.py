"""Describing mlx-lm's models to the fused step. The family table names the function for each."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import gemma3_text, smollm3
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, SuScaledRoPE, YarnRoPE

from edgespec.models.patches.embedded import reads_pictures_whole, rope_axes, rope_sections
from edgespec.models.patches.native_layers import Native
from edgespec.models.patches.native_ops import rope_frequencies
from edgespec.models.patches.stage import Absent
from edgespec.models.runners.fused.layers import (
    Activation,
    Attention,
    Branch,
    Convolution,
    Experts,
    GatedDelta,
    Layer,
    LayerEmbedding,
    LayerInput,
    Matrix,
    Mlp,
    Norm,
    Rope,
    ShortConv,
    Stack,
    Sublayer,
)


class NotFusedError(Exception):
    """The model has a part that the fused step lacks."""


def _text_model(module: nn.Module) -> nn.Module:
    return module.get("language_model") or module


def llama(model: nn.Module) -> Stack:
    def layer(own: nn.Module) -> Layer:
        window = model.args.sliding_window if getattr(own, "use_sliding", False) else 0
        mixer = attention(own.self_attn, model.args.num_attention_heads, window=window)
        return Layer([sublayer(own.input_layernorm, mixer), _feed_forward(own)])

    return stack(model, layer)


def _feed_forward(layer: nn.Module) -> Sublayer:
    """That of Llama and Qwen: one MLP, or experts, perhaps with one that every row visits."""
    block, norm = layer.mlp, layer.post_attention_layernorm
    if "switch_mlp" not in block:
        return sublayer(norm, mlp(block))
    routed = experts(block.switch_mlp, block.gate, "silu", chosen=block.top_k, renormalize=block.norm_topk_prob)
    if "shared_expert" not in block:
        return sublayer(norm, routed)
    return sublayer(norm, routed, mlp(block.shared_expert, share=block.shared_expert_gate))


def qwen3_5(module: nn.Module) -> Stack:
    model = _text_model(module)

    def layer(own: nn.Module) -> Layer:
        if own.is_linear:
            return Layer([sublayer(own.input_layernorm, _gated_delta(own.linear_attn)), _feed_forward(own)])
        turning = rope(own.self_attn.rope, rope_sections(module))
        mixer = attention(own.self_attn, model.args.num_attention_heads, gated=True, rope=turning)
        return Layer([sublayer(own.input_layernorm, mixer), _feed_forward(own)])

    return stack(model, layer)


def _gated_delta(net: nn.Module) -> GatedDelta:
    return GatedDelta(
        input=matrix(net.in_proj_qkv),
        convolution=convolution(net.conv1d),
        strength=matrix(net.in_proj_b),
        decay=matrix(net.in_proj_a),
        decay_rate=mx.exp(net.A_log.astype(mx.float32)),
        decay_bias=net.dt_bias,
        norm=gain(net.norm),
        gate=matrix(net.in_proj_z),
        output=matrix(net.out_proj),
        key_heads=net.num_k_heads,
        key_width=net.head_k_dim,
        value_heads=net.num_v_heads,
        value_width=net.head_v_dim,
    )


def lfm2(model: nn.Module) -> Stack:
    def mixer(own: nn.Module) -> object:
        if own.is_attention_layer:
            norms = {"query_norm": gain(own.self_attn.q_layernorm), "key_norm": gain(own.self_attn.k_layernorm)}
            return attention(own.self_attn, model.args.num_attention_heads, **norms)
        conv = own.conv
        return ShortConv(input=matrix(conv.in_proj), convolution=convolution(conv.conv), output=matrix(conv.out_proj))

    def layer(own: nn.Module) -> Layer:
        block = own.feed_forward
        dense = Mlp(gate=matrix(block.w1), up=matrix(block.w3), down=matrix(block.w2))
        return Layer([sublayer(own.operator_norm, mixer(own)), sublayer(own.ffn_norm, dense)])

    return stack(model, layer)


def gemma3(module: nn.Module) -> Stack:
    model = _text_model(module)
    args, sees_ahead = model.args, reads_pictures_whole(module)

    def layer(own: nn.Module) -> Layer:
        window = args.sliding_window if own.self_attn.is_sliding else 0
        mixer = attention(own.self_attn, args.num_attention_heads, window=window, sees_ahead=sees_ahead)
        return Layer([sublayer(own.input_layernorm, mixer, after=own.post_attention_layernorm), _gemma_mlp(own)])

    scale = float(mx.array(args.hidden_size**0.5, mx.bfloat16))  # it was trained with this rounding
    return stack(model, layer, embedding_scale=scale)


def _gemma_mlp(layer: nn.Module) -> Sublayer:
    return sublayer(layer.pre_feedforward_layernorm, mlp(layer.mlp, "gelu"), after=layer.post_feedforward_layernorm)


def gemma4(module: nn.Module) -> Stack:
    model = _text_model(module)
    args, body = model.args, model.model
    sources = {id(own): source for own, source in zip(model.layers, body.previous_kvs, strict=True)}

    def layer(own: nn.Module) -> Layer:
        sliding = own.self_attn.is_sliding
        mixer = attention(
            own.self_attn,
            args.num_attention_heads,
            value_norm=True,
            source=sources[id(own)],
            window=args.sliding_window if sliding else 0,
            sees_ahead=sliding and reads_pictures_whole(module),
        )
        sublayers = [
            sublayer(own.input_layernorm, mixer, after=own.post_attention_layernorm),
            _gemma4_experts(own) if own.enable_moe else _gemma_mlp(own),
        ]
        if args.hidden_size_per_layer_input:
            own_input = LayerInput(matrix(own.per_layer_input_gate), matrix(own.per_layer_projection))
            sublayers.append(sublayer(None, own_input, after=own.post_per_layer_input_norm))
        return Layer(sublayers, float(own.layer_scalar))

    layer_embedding = None
    if args.hidden_size_per_layer_input:
        table, projection = matrix(body.embed_tokens_per_layer), matrix(body.per_layer_model_projection)
        layer_embedding = LayerEmbedding(table, projection, gain(body.per_layer_projection_norm))
    return stack(
        model,
        layer,
        embedding_scale=body.embed_scale,
        layer_embedding=layer_embedding,
        logit_cap=args.final_logit_softcapping or 0.0,
    )


def _gemma4_experts(layer: nn.Module) -> Sublayer:
    router = layer.router
    routed = experts(
        layer.experts.switch_glu,
        router.proj,
        "gelu",
        chosen=layer.config.top_k_experts,
        renormalize=True,
        router_norm=router.scale.astype(mx.float32) * layer.config.hidden_size**-0.5,
        scales=router.per_expert_scale,
    )
    branches = [
        Branch(gain(layer.pre_feedforward_layernorm), mlp(layer.mlp, "gelu"), gain(layer.post_feedforward_layernorm_1)),
        Branch(gain(layer.pre_feedforward_layernorm_2), routed, gain(layer.post_feedforward_layernorm_2)),
    ]
    return Sublayer(branches, gain(layer.post_feedforward_layernorm))


# The parts that the families have in common


def matrix(layer: nn.Module | None) -> Matrix:
    if layer is None:
        return None
    if not isinstance(layer, Native):
        raise NotFusedError
    return layer.matrix


def gain(norm: nn.Module | None) -> Norm:
    if norm is None:
        return None
    return 1 + norm.weight.astype(mx.float32) if isinstance(norm, gemma3_text.RMSNorm) else norm.weight


def rope(module: nn.Module, sections: Sequence[int] | None = None) -> Rope | None:
    if isinstance(module, smollm3.NoPE):
        return None
    if isinstance(module, SuScaledRoPE):
        return Rope(1 / module._freqs, interleaved=False, gain=module._scale)
    if isinstance(module, nn.RoPE):
        frequencies = rope_frequencies(module.dims, module.base, module.scale)
    elif isinstance(module, Llama3RoPE | YarnRoPE | ProportionalRoPE):
        frequencies = 1 / module._freqs
    else:
        raise NotFusedError
    axes = mx.array(rope_axes(np.arange(frequencies.size), sections)) if sections else None
    return Rope(frequencies, module.traditional, module.mscale if isinstance(module, YarnRoPE) else 1.0, axes)


def attention(module: nn.Module, heads: int, **differences: Any) -> Attention:
    """Attention whose parts have Llama's and Qwen's names, but for the `differences`."""
    output = module.get("o_proj") or module.out_proj
    usual: dict[str, Any] = {
        "query": matrix(module.q_proj),
        "key": matrix(module.get("k_proj")),
        "value": matrix(module.get("v_proj")),
        "output": matrix(output),
        "width": matrix(output).inputs // heads,
        "scale": module.scale,
        "rope": rope(module.rope),
        "query_norm": gain(module.get("q_norm")),
        "key_norm": gain(module.get("k_norm")),
    }
    return Attention(**usual | differences)


def convolution(module: nn.Conv1d) -> Convolution:
    return Convolution(module.weight.squeeze(-1).T, module.get("bias"))


def mlp(module: nn.Module, activation: Activation = "silu", share: nn.Module | None = None) -> Mlp:
    return Mlp(matrix(module.gate_proj), matrix(module.up_proj), matrix(module.down_proj), activation, matrix(share))


def experts(module: nn.Module, router: nn.Module, activation: Activation, **routing: Any) -> Experts:
    each = mlp(module)
    return Experts(router=matrix(router), gate=each.gate, up=each.up, down=each.down, activation=activation, **routing)


def sublayer(before: nn.Module | None, *operations: Any, after: nn.Module | None = None) -> Sublayer:
    """Operations between the same two norms."""
    return Sublayer([Branch(gain(before), operation) for operation in operations], gain(after))


def stack(model: nn.Module, layer: Callable[[nn.Module], Layer], **differences: Any) -> Stack:
    """A layer that another rank runs does nothing here, and keeps its number."""
    body = model.model
    norm = body.get("norm") or body.embedding_norm
    return Stack(
        embedding=matrix(body.embed_tokens),
        layers=[Layer([]) if isinstance(own, Absent) else layer(own) for own in model.layers],
        norm=gain(norm),
        head=matrix(model.get("lm_head", body.embed_tokens)),
        epsilon=norm.eps,
        **differences,
    )
