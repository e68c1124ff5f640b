"""The DSpark head inside a DeepSeek-V4.1 checkpoint: stages like the target's own layers, and a Markov head."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import deepseek_v41

from edgespec.drafters.protocol import Context, DraftWriter
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.drafter import TrainedDrafter
from edgespec.drafters.trained.dspark import MarkovHead
from edgespec.drafters.trained.layers import split_heads
from edgespec.drafters.trained.mtp import head_files
from edgespec.drafters.trained.state import CachedState, Past
from edgespec.models.loading.strict import Tensors, read_safetensors
from edgespec.models.model import Model

IN_A_STAGE = re.compile(r"mtp\.(\d+)\.")
BESIDE_THE_STAGES = re.compile(r"layers\.\d+\.(?=main_proj\.|main_norm\.|norm\.|markov_head\.)")
MARKOV_PARTS = {"markov_head.embed.": "markov_head.markov_w1.", "markov_head.head.": "markov_head.markov_w2."}


def has_dspark_head(config: Config) -> bool:
    return config.layer_type.startswith("deepseek_v41") and bool(config.get("dspark_block_size"))


class StageAttention(deepseek_v41.Attention):
    """A block attends to all of itself and to a window of the target's states. One latent is both key and value."""

    def __init__(self, args: deepseek_v41.ModelArgs) -> None:
        super().__init__(args, 0)
        self.window = args.sliding_window

    def append_kv(self, context: mx.array, past: Past) -> None:
        latents = self._latents(context, past.offset)
        past.update_and_fetch(latents, latents)

    def __call__(self, x: mx.array, *, cache: Past, **unused: Any) -> mx.array:  # type: ignore[override]
        """x is [1, rows, hidden], and begins where the cache ends."""
        rows, anchor, held = x.shape[1], cache.offset, cache.rows(cache.offset - self.window)
        assert held
        queries = self._rotated(split_heads(self.q_b_proj(self.q_a_norm(self.q_a_proj(x[0]))), self.head_dim), anchor)
        latents = self._latents(x[0], anchor)
        # The values equal the keys, but if nothing read them their unevaluated graph would grow every round.
        keys, values = (mx.concatenate([part, latents], axis=2) for part in held)
        mixed = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=self.head_dim**-0.5, sinks=self.sinks.astype(x.dtype)
        )
        groups = self._rotated(mixed, anchor, inverse=True).swapaxes(1, 2).reshape(rows, self.o_groups, 1, -1)
        return self.o_b_proj(self.o_a_proj(groups, mx.arange(self.o_groups)[None]).reshape(1, rows, -1))

    def _latents(self, x: mx.array, position: int) -> mx.array:
        return self._rotated(self.kv_norm(self.kv_proj(x))[None, None], position)

    def _rotated(self, x: mx.array, position: int, *, inverse: bool = False) -> mx.array:
        """RoPE rotates only the end of each head."""
        rotated = self.rope(x[..., -self.rope_dim :], offset=position, inverse=inverse)
        return mx.concatenate([x[..., : -self.rope_dim], rotated], axis=-1)


class DeepseekDSpark(TrainedDrafter):
    name = "dspark"

    def __init__(self, config: Config, target: Model) -> None:
        super().__init__(config, target)
        self.taps = config.taps(config.get("dspark_target_layer_ids"), target)
        self.block_size = config.count("dspark_block_size")
        self.mask_token = config.count("dspark_noise_token_id", least=0)
        if self.mask_token >= target.width:
            config.misfit(target, f"its noise token {self.mask_token} is not in the vocabulary")
        args = deepseek_v41.ModelArgs.from_dict(dict(config.raw))
        self.args = replace(
            args,
            compress_ratios=(),
            kv_source_layer_ids=(),
            index_source_layer_ids=(),
            n_routed_experts=config.count("dspark_n_routed_experts", 0, least=0) or args.n_routed_experts,
            num_experts_per_tok=config.count("dspark_num_experts_per_tok", 0, least=0) or args.num_experts_per_tok,
        )
        hidden, rank = args.hidden_size, config.count("dspark_markov_rank", 256)
        self.main_proj = nn.Linear(len(self.taps) * hidden, hidden, bias=False)
        self.main_norm, self.norm = nn.RMSNorm(hidden, args.rms_norm_eps), nn.RMSNorm(hidden, args.rms_norm_eps)
        self.markov_head = MarkovHead(config, rank, hidden, self.vocabulary, self.width)

    def files(self, folder: Path) -> Sequence[Path]:
        return head_files(folder, self.config)

    def read(self, files: Sequence[Path]) -> Tensors:
        """FP8 and FP4 matrices stay packed, as the target's do."""
        stored = {name: tensor for file in files for name, tensor in read_safetensors(file)[0].items()}
        return {name: tensor for name, tensor in stored.items() if IN_A_STAGE.match(name) and "confidence" not in name}

    def adopt(self, tensors: Tensors) -> Tensors:
        """A model as deep as there are stages lends its layers and its conversion of weights."""
        count = len({name.split(".")[1] for name in tensors})
        model = deepseek_v41.Model(replace(self.args, num_hidden_layers=count))
        self.layers = list(model.model.layers)
        for layer in self.layers:
            layer.self_attn = StageAttention(self.args)
        converted = model.sanitize({IN_A_STAGE.sub(r"layers.\1.", name): tensor for name, tensor in tensors.items()})
        return {_our_name(name): tensor for name, tensor in converted.items()}

    def block(self, anchor: int, rows: int, pasts: Sequence[Past]) -> mx.array:
        """[rows, hidden]. Row j is about the draft's token j."""
        embedded = self.embed(mx.array([[anchor] + [self.mask_token] * (rows - 1)]))
        streams = mx.repeat(embedded[:, :, None], self.args.hc_mult, axis=2)
        shares = (mx.arange(self.args.hc_mult) == 0).astype(mx.float32)  # of each stream in the next layer's input
        for layer, past in zip(self.layers, pasts, strict=True):
            streams, shares = layer(streams, shares, start_pos=past.offset, window_idx=None, cache=past, shared={})
        return self.norm((shares[..., None] * streams).sum(axis=2)[0].astype(self.dtype))

    def propose(self, state: CachedState, features: mx.array, context: Context, draft: DraftWriter) -> None:
        anchor, pasts = context.tokens[-1], state.pasts
        with self.target.backend.ops():
            fused = self.main_norm(self.main_proj(features.astype(self.dtype)))
            for index, layer in enumerate(self.layers):
                pasts[index] = pasts[index].within(layer.self_attn.window)
                layer.self_attn.append_kv(fused, pasts[index])
            token = self._write(self.block(anchor, self.block_size, pasts), mx.array([anchor]), draft)
            if draft.room:  # rows see each other, so a longer block would spoil those that it was trained to draft
                longer = self.block(anchor, self.block_size + draft.room, pasts)
                self._write(longer[self.block_size :], token, draft)

    def _write(self, hidden: mx.array, token: mx.array, draft: DraftWriter) -> mx.array:
        """Draw from each row, biased by the token before it, and return the last token."""
        markov = self.markov_head
        for logits in self.head(hidden[: draft.room])[:, None]:
            if draft.room:
                token = draft.draw(logits + markov.markov_w2(markov.markov_w1(token))[:, : logits.shape[1]])
        return token


def _our_name(name: str) -> str:
    name = BESIDE_THE_STAGES.sub("", name.removeprefix("model."))
    for theirs, ours in MARKOV_PARTS.items():
        name = name.replace(theirs, ours)
    return name
