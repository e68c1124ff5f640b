"""The layers of a block drafter. A block attends to itself and to keys made from the target's hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from edgespec.drafters.trained.config import Config, Sizes
from edgespec.drafters.trained.layers import MLP, Attention, AttentionPattern, split_heads
from edgespec.drafters.trained.state import Past

Sublayer = Callable[[mx.array], mx.array]


class BlockAttention(Attention):
    def __init__(self, config: Config, sizes: Sizes, rope: nn.Module, layer: int) -> None:
        super().__init__(sizes, rope, qk_norm=True, bias=bool(config.get("attention_bias")))
        self.pattern = _attention_pattern(config, layer)
        if config.get("attention_sink_bias"):
            self.attention_sink_bias = mx.zeros(sizes.heads)

    def block(self, x: mx.array, past: Past, skipped: Sequence[range]) -> mx.array:
        """Attend from a block that begins where `past` ends, and leave `past` as it was."""
        anchor = past.offset
        mixed = self(x, past, self.pattern, skipped)
        past.rewind(anchor)
        return mixed


class Convolution(nn.Module):
    """Mixes each row of a block with those just before it, on both sides of a sublayer. The row steers the kernel."""

    def __init__(self, config: Config, hidden: int) -> None:
        super().__init__()
        size, self.group = config.count("conv_kernel_size"), config.count("conv_group_size")
        if hidden % self.group:
            config.invalid("hidden_size must be a multiple of conv_group_size")
        self.base_kernel = mx.zeros((2, size, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * size * hidden // self.group, bias=False)

    def __call__(self, sublayer: Sublayer, x: mx.array) -> mx.array:
        steering = mx.repeat(self.kernel_projection(x), self.group, axis=-1)
        kernels = self.base_kernel + steering.reshape(-1, *self.base_kernel.shape)  # [rows, 2, size, hidden]
        return _convolve(sublayer(_convolve(x, kernels[:, 0])), kernels[:, 1])


class BlockLayer(nn.Module):
    """A Qwen3 layer, with convolutions if the config has them."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        sizes = config.sizes()
        activation = config.get("hidden_act", "silu")
        if activation not in ("silu", "gelu_pytorch_tanh"):
            config.unsupported(f"the activation {activation!r}")
        # Of rotations given by layer type, `speculators` trains every layer with the sliding one.
        rope = config.rope(sizes.head_dim, layer_type="sliding_attention")
        self.input_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.self_attn = BlockAttention(config, sizes, rope, index)
        self.post_attention_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.mlp = MLP(sizes, None if activation == "silu" else nn.gelu_approx)
        convolved = config.get("conv_kernel_size")
        self.attention_conv = Convolution(config, sizes.hidden) if convolved else _directly
        self.mlp_conv = Convolution(config, sizes.hidden) if convolved else _directly

    def __call__(self, x: mx.array, past: Past, skipped: Sequence[range]) -> mx.array:
        x = x + self.attention_conv(lambda rows: self.self_attn.block(rows, past, skipped), self.input_layernorm(x))
        return x + self.mlp_conv(self.mlp, self.post_attention_layernorm(x))


class GemmaAttention(BlockAttention):
    """The full attention of Gemma 4, whose values are normed, and may be its raw keys."""

    def __init__(self, config: Config, layer: int) -> None:
        shared = config.get("attention_k_eq_v")
        sizes = replace(config.sizes(), head_dim=config.count("global_head_dim"))
        if shared:
            sizes = replace(sizes, kv_heads=config.count("num_global_key_value_heads"))
        super().__init__(config, sizes, config.rope(sizes.head_dim), layer)
        self.scale = 1.0
        self.eps = sizes.eps
        if shared:
            del self["v_proj"]

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        keys = split_heads(self.k_proj(x), self.head_dim)
        values = split_heads(self.v_proj(x), self.head_dim) if "v_proj" in self else keys
        return self.rope(self.k_norm(keys), offset=position), mx.fast.rms_norm(values, None, self.eps)


class GemmaLayer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        sizes = config.sizes()
        self.input_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.self_attn = GemmaAttention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.mlp = MLP(sizes, nn.gelu_approx)
        self.post_feedforward_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.layer_scalar = mx.ones(1)

    def __call__(self, x: mx.array, past: Past, skipped: Sequence[range]) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn.block(self.input_layernorm(x), past, skipped))
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return x * self.layer_scalar


def _attention_pattern(config: Config, layer: int) -> AttentionPattern:
    kinds = config.get("layer_types")
    kind = kinds[layer] if kinds else "full_attention"
    if kind not in ("full_attention", "sliding_attention"):
        config.unsupported(f"a layer of type {kind!r}")
    sliding = kind == "sliding_attention"
    window = None
    if sliding or config.get("use_swa"):
        window = config.count("swa_window_size", config.get("sliding_window"))
    if config.speculators:
        default = config.get("speculators_model_type") == "dflash2"
        causal = sliding and not config.get("sliding_window_non_causal", default)
        return AttentionPattern(causal, window, from_anchor=True)
    causal = config.get("is_causal", config.get("causal", config.get("dflash_query_causal", sliding)))
    return AttentionPattern(bool(causal), window)


def _directly(sublayer: Sublayer, x: mx.array) -> mx.array:
    return sublayer(x)


def _convolve(x: mx.array, kernels: mx.array) -> mx.array:
    """`kernels[t, back]` weighs row t - back."""
    result = kernels[:, 0] * x
    for back in range(1, kernels.shape[1]):
        result = result + kernels[:, back] * mx.pad(x, [(back, 0), (0, 0)])[:-back]
    return result
