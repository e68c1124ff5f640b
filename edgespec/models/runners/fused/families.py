"""The families that the fused step runs, each described from mlx-lm's definition of it."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn
from mlx_lm.models import (
    gemma3,
    gemma3_text,
    gemma4,
    gemma4_text,
    lfm2,
    llama,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)

from edgespec.models.runners.embedded import reads_pictures_whole, rope_sections
from edgespec.models.runners.fused.layers import (
    Branch,
    GatedDelta,
    Layer,
    LayerEmbedding,
    LayerInput,
    Mlp,
    ShortConv,
    Stack,
    Sublayer,
)
from edgespec.models.runners.fused.parts import (
    NotFusedError,
    attention,
    convolution,
    experts,
    gain,
    matrix,
    mlp,
    rope,
    stack,
    sublayer,
)


def describe(module: nn.Module) -> Stack | None:
    """None if the model is of another family, or has a part that the fused step lacks."""
    if type(module) not in _FAMILIES:
        return None
    try:
        return _FAMILIES[type(module)](module)
    except NotFusedError:
        return None


def _text_model(module: nn.Module) -> nn.Module:
    return module.get("language_model") or module


def _llama(model: nn.Module) -> Stack:
    def layer(own: nn.Module) -> Layer:
        window = model.args.sliding_window if getattr(own, "use_sliding", False) else 0
        mixer = attention(own.self_attn, model.args.num_attention_heads, window=window)
        return Layer([sublayer(own.input_layernorm, mixer), _feed_forward(own)])

    return stack(model, [layer(own) for own in model.layers])


def _feed_forward(layer: nn.Module) -> Sublayer:
    """That of Llama and Qwen: one MLP, or experts, perhaps with one that every row visits."""
    block, norm = layer.mlp, layer.post_attention_layernorm
    if "switch_mlp" not in block:
        return sublayer(norm, mlp(block))
    routed = experts(block.switch_mlp, block.gate, "silu", chosen=block.top_k, renormalize=block.norm_topk_prob)
    if "shared_expert" not in block:
        return sublayer(norm, routed)
    return sublayer(norm, routed, mlp(block.shared_expert, share=block.shared_expert_gate))


def _qwen3_5(module: nn.Module) -> Stack:
    model = _text_model(module)

    def layer(own: nn.Module) -> Layer:
        if own.is_linear:
            return Layer([sublayer(own.input_layernorm, _gated_delta(own.linear_attn)), _feed_forward(own)])
        turning = rope(own.self_attn.rope, rope_sections(module))
        mixer = attention(own.self_attn, model.args.num_attention_heads, gated=True, rope=turning)
        return Layer([sublayer(own.input_layernorm, mixer), _feed_forward(own)])

    return stack(model, [layer(own) for own in model.layers])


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


def _lfm2(model: nn.Module) -> Stack:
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

    return stack(model, [layer(own) for own in model.layers])


def _gemma3(module: nn.Module) -> Stack:
    model = _text_model(module)
    args, sees_ahead = model.args, reads_pictures_whole(module)

    def layer(own: nn.Module) -> Layer:
        window = args.sliding_window if own.self_attn.is_sliding else 0
        mixer = attention(own.self_attn, args.num_attention_heads, window=window, sees_ahead=sees_ahead)
        return Layer([sublayer(own.input_layernorm, mixer, after=own.post_attention_layernorm), _gemma_mlp(own)])

    scale = float(mx.array(args.hidden_size**0.5, mx.bfloat16))  # it was trained with this rounding
    return stack(model, [layer(own) for own in model.layers], embedding_scale=scale)


def _gemma_mlp(layer: nn.Module) -> Sublayer:
    return sublayer(layer.pre_feedforward_layernorm, mlp(layer.mlp, "gelu"), after=layer.post_feedforward_layernorm)


def _gemma4(module: nn.Module) -> Stack:
    model = _text_model(module)
    args, body = model.args, model.model

    def layer(own: nn.Module, source: int) -> Layer:
        sliding = own.self_attn.is_sliding
        mixer = attention(
            own.self_attn,
            args.num_attention_heads,
            value_norm=True,
            source=source,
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
        [layer(own, source) for own, source in zip(model.layers, body.previous_kvs, strict=True)],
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


_FAMILIES: dict[type, Callable[[nn.Module], Stack]] = {
    llama.Model: _llama,
    smollm3.Model: _llama,
    qwen2.Model: _llama,
    qwen3.Model: _llama,
    qwen3_moe.Model: _llama,
    qwen3_5.Model: _qwen3_5,
    qwen3_5_moe.Model: _qwen3_5,
    lfm2.Model: _lfm2,
    gemma3.Model: _gemma3,
    gemma3_text.Model: _gemma3,
    gemma4.Model: _gemma4,
    gemma4_text.Model: _gemma4,
}
