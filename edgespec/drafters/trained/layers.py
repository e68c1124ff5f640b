"""The parts of a decoder layer, named as checkpoints name them. Hidden states are [rows, width], with no batch axis."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu

from edgespec.drafters.trained.config import Sizes
from edgespec.drafters.trained.state import Past


class MLP(nn.Module):
    """Gated by SiLU, unless another activation is given."""

    def __init__(self, sizes: Sizes, activation: Callable[[mx.array], mx.array] | None = None) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(sizes.hidden, sizes.intermediate, bias=False)
        self.up_proj = nn.Linear(sizes.hidden, sizes.intermediate, bias=False)
        self.down_proj = nn.Linear(sizes.intermediate, sizes.hidden, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(self.activation(gate) * up if self.activation else swiglu(gate, up))


class Attention(nn.Module):
    """Grouped-query attention. Queries, keys and values are [1, heads, rows, head_dim]."""

    def __init__(
        self, sizes: Sizes, rope: nn.Module, *, qk_norm: bool, inputs: int | None = None, bias: bool = False
    ) -> None:
        super().__init__()
        inputs = inputs or sizes.hidden
        self.head_dim = sizes.head_dim
        self.scale = sizes.head_dim**-0.5
        self.rope = rope
        self.q_proj = nn.Linear(inputs, sizes.heads * sizes.head_dim, bias)
        self.k_proj = nn.Linear(inputs, sizes.kv_heads * sizes.head_dim, bias)
        self.v_proj = nn.Linear(inputs, sizes.kv_heads * sizes.head_dim, bias)
        self.o_proj = nn.Linear(sizes.heads * sizes.head_dim, sizes.hidden, bias)
        self.q_norm = nn.RMSNorm(sizes.head_dim, sizes.eps) if qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(sizes.head_dim, sizes.eps) if qk_norm else nn.Identity()

    def __call__(self, x: mx.array, past: Past) -> mx.array:
        """Append the rows to `past` and attend causally."""
        queries = self.queries(x, past.offset)
        keys, values = past.update_and_fetch(*self.keys_and_values(x, past.offset))
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.scale, mask="causal")
        return self.o_proj(join_heads(mixed))

    def queries(self, x: mx.array, position: int) -> mx.array:
        return self.rope(self.q_norm(split_heads(self.q_proj(x), self.head_dim)), offset=position)

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        keys = self.k_norm(split_heads(self.k_proj(x), self.head_dim))
        return self.rope(keys, offset=position), split_heads(self.v_proj(x), self.head_dim)


class Layer(nn.Module):
    """A pre-norm decoder layer around the given attention."""

    def __init__(self, sizes: Sizes, attention: Attention) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.self_attn = attention
        self.post_attention_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.mlp = MLP(sizes)

    def __call__(self, x: mx.array, past: Past) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), past)
        return x + self.mlp(self.post_attention_layernorm(x))


def split_heads(x: mx.array, head_dim: int) -> mx.array:
    return x.reshape(1, x.shape[0], -1, head_dim).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).reshape(x.shape[2], -1)
