"""The parts of a decoder layer, named as checkpoints name them. Hidden states are [rows, width], with no batch axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu

from edgespec.drafters.trained.config import Sizes
from edgespec.drafters.trained.state import Past


@dataclass(frozen=True)
class AttentionPattern:
    """What new rows can see in one layer."""

    causal: bool
    window: int | None
    from_anchor: bool = False  # whether the window is the first row's for every row, or moves with the row

    def mask(self, rows: int, context: int) -> mx.array | str | None:
        """For `rows` rows whose keys follow `context` others, of which there are no more than `window`."""
        if self.window is None or self.from_anchor:
            return "causal" if self.causal else None
        back = mx.arange(rows)[:, None] - mx.arange(-context, rows)
        return (back < self.window) & (back >= 0 if self.causal else back > -self.window)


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

    def __call__(self, x: mx.array, past: Past, pattern: AttentionPattern, skipped: Sequence[range] = ()) -> mx.array:
        """Append the rows to `past`, and attend to all that the pattern allows but those `skipped`."""
        rows = len(x)
        queries = self.rope(self.q_norm(split_heads(self.q_proj(x), self.head_dim)), offset=past.offset)
        keys, values = self.append_kv(x, past)
        if skipped:
            keys, values = _without(keys, skipped, past.start), _without(values, skipped, past.start)
        if pattern.window:
            keys, values = keys[:, :, -pattern.window - rows :], values[:, :, -pattern.window - rows :]
        mask, sinks = pattern.mask(rows, keys.shape[2] - rows), self.get("attention_sink_bias")
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.scale, mask=mask, sinks=sinks)
        return self.o_proj(join_heads(mixed))

    def append_kv(self, x: mx.array, past: Past) -> tuple[mx.array, mx.array]:
        """Append the rows to `past`, and return all of its keys and values."""
        return past.update_and_fetch(*self.keys_and_values(x, past.offset))

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        keys = self.k_norm(split_heads(self.k_proj(x), self.head_dim))
        return self.rope(keys, offset=position), split_heads(self.v_proj(x), self.head_dim)


def _without(heads: mx.array, skipped: Sequence[range], start: int) -> mx.array:
    """`heads` begins at row `start`, and `skipped` is in order."""
    edges = [0, *(max(edge - start, 0) for rows in skipped for edge in (rows.start, rows.stop)), heads.shape[2]]
    return mx.concatenate(
        [heads[:, :, first:last] for first, last in zip(edges[::2], edges[1::2], strict=True)], axis=2
    )


def split_heads(x: mx.array, head_dim: int) -> mx.array:
    return x.reshape(1, x.shape[0], -1, head_dim).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).reshape(x.shape[2], -1)
