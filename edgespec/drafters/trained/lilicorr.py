"""LiLiCorr: a small transformer reads the best tokens of every row, and scores how well each follows another."""

import mlx.core as mx
import mlx.nn as nn

from edgespec.drafters.protocol import DraftWriter
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.dflash import Block, DFlash, best_tokens
from edgespec.drafters.trained.layers import join_heads, split_heads
from edgespec.models.model import Model

# The authors' class numbers the parts of its MLPs; published checkpoints name them.
NAMES = {
    r"\.feature_mlp\.0\.": ".feature_norm.",
    r"\.feature_mlp\.1\.": ".feature_mlp.up_proj.",
    r"\.feature_mlp\.3\.": ".feature_mlp.down_proj.",
    r"\.mlp\.0\.": ".mlp.up_proj.",
    r"\.mlp\.2\.": ".mlp.down_proj.",
    r"\.in_proj_": ".in_proj.",
}
STATISTICS = 5  # for each candidate


class PlainMLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(inputs, inner)
        self.down_proj = nn.Linear(inner, outputs)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(nn.silu(self.up_proj(x)))


class LatticeLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, eps: float) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.attn_norm = nn.RMSNorm(width, eps)
        self.attn = {"in_proj": nn.Linear(width, 3 * width), "out_proj": nn.Linear(width, width)}
        self.mlp_norm = nn.RMSNorm(width, eps)
        self.mlp = PlainMLP(width, inner, width)

    def __call__(self, x: mx.array, bias: mx.array) -> mx.array:
        queries, keys, values = split_heads(self.attn["in_proj"](self.attn_norm(x)), self.head_dim).split(3, axis=1)
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.head_dim**-0.5, mask=bias)
        x = x + self.attn["out_proj"](join_heads(mixed))
        return x + self.mlp(self.mlp_norm(x))


class Lattice(nn.Module):
    """Gives each of the [slots, candidates] tokens a unit vector to be entered by, and one to be left by."""

    def __init__(self, config: Config, slots: int, candidates: int) -> None:
        super().__init__()
        sizes, heads = config.sizes(), config.count("lilicorr_num_heads")
        width = config.count("lilicorr_hidden_size", 0, least=0) or sizes.hidden
        if width % heads:
            config.invalid("lilicorr_hidden_size must be a multiple of lilicorr_num_heads")
        inner, factors = int(width * config.number("lilicorr_mlp_ratio")), config.count("lilicorr_factor_dim")
        self.shortest = config.number("lilicorr_vector_eps")
        self.token_proj = nn.Linear(sizes.hidden, width) if width != sizes.hidden else nn.Identity()
        self.pass_hidden_proj = nn.Linear(sizes.hidden, width)
        self.feature_norm = nn.LayerNorm(STATISTICS)
        self.feature_mlp = PlainMLP(STATISTICS, width, width)
        self.slot_embedding = mx.zeros((1, 1, slots, 1, width))
        self.rank_embedding = mx.zeros((1, 1, 1, candidates, width))
        self.relative_slot_bias = mx.zeros((heads, 2 * slots + 1))
        self.same_slot_bias = mx.zeros(heads)
        self.layers = [LatticeLayer(width, heads, inner, sizes.eps) for _ in range(config.count("lilicorr_num_layers"))]
        self.output_norm = nn.RMSNorm(width, sizes.eps)
        self.context_proj = nn.Linear(sizes.hidden, width)
        self.anchor_norm = nn.RMSNorm(width, sizes.eps)
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.in_head = nn.Linear(width, factors)
        self.out_head = nn.Linear(width, factors)
        self.anchor_out_head = nn.Linear(width, factors)

    def __call__(self, block: Block, embeddings: mx.array, logprobs: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        """The anchor's way out [1, factors], then the candidates' ways in and out, [slots, candidates, factors]."""
        slots, candidates = logprobs.shape
        statistics = self.feature_norm(_statistics(logprobs).astype(embeddings.dtype))
        nodes = self.token_proj(embeddings) + self.pass_hidden_proj(block.hidden)[:, None]
        nodes = (nodes + self.feature_mlp(statistics) + self.slot_embedding + self.rank_embedding).flatten(0, -2)

        slot = mx.repeat(mx.arange(slots), candidates)
        apart = slot[:, None] - slot
        bias = self.relative_slot_bias[:, apart + slots] + (apart == 0) * self.same_slot_bias[:, None, None]
        for layer in self.layers:
            nodes = layer(nodes, bias.astype(nodes.dtype))
        nodes = self.output_norm(nodes).reshape(slots, candidates, -1)

        anchor = self.anchor_norm(self.context_proj(block.context))
        joined = mx.concatenate([nodes, mx.broadcast_to(anchor, nodes.shape), nodes * anchor], -1)
        nodes = nn.silu(self.factor_input_proj(joined))
        return (
            self._unit(self.anchor_out_head(anchor)),
            self._unit(self.in_head(nodes)),
            self._unit(self.out_head(nodes)),
        )

    def _unit(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        return x / mx.maximum(mx.linalg.norm(x, axis=-1, keepdims=True), self.shortest)


class LiLiCorr(DFlash):
    name = "lilicorr"
    renames = NAMES

    def __init__(self, config: Config, target: Model) -> None:
        super().__init__(config, target)
        self.candidates = self.candidate_count("lilicorr_candidate_topk")
        self.sharpness = config.number("lilicorr_logit_scale")
        self.lilicorr = Lattice(config, self.longest, self.candidates)

    def write(self, block: Block, draft: DraftWriter) -> None:
        logits = self.logits(block.hidden).astype(mx.float32)
        candidates = best_tokens(logits, self.candidates)
        logprobs = mx.take_along_axis(logits, candidates, axis=-1) - mx.logsumexp(logits, axis=-1, keepdims=True)
        way_out, ways_in, ways_out = self.lilicorr(block, self.embed(candidates), logprobs)
        for slot in range(self.longest):
            if not draft.room:
                break
            token = draft.draw(self.sharpness * way_out @ ways_in[slot].T, candidates[slot])
            way_out = ways_out[slot, mx.argmax(candidates[slot] == token, keepdims=True)]


def _statistics(logprobs: mx.array) -> mx.array:
    count = logprobs.shape[1]
    rank = mx.broadcast_to(mx.arange(count), logprobs.shape)
    return mx.stack([logprobs, mx.exp(logprobs), logprobs - logprobs[:, :1], rank / max(count - 1, 1), rank == 0], -1)
