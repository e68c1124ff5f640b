"""Gemma 4: a picture keeps its shape within a budget of rows, each the average of a square of patches."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from edgespec.models.vision.family import TILE_PIXELS, Plan, Tower, VisionFamily
from edgespec.models.vision.layers import (
    Rotation,
    TowerAttention,
    TowerGelu,
    TowerLinear,
    axis_angles,
    check_activation,
    in_squares,
)

_BUDGETS = (70, 140, 280, 560, 1120)  # the numbers of rows that it was trained with


class _ClippedLinear(nn.Module):
    """The small models keep, for each matrix, the range that its inputs and its outputs were trained in."""

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = TowerLinear(inputs, outputs, bias=False)
        self.clipped = config.use_clipped_linears
        if self.clipped:
            self.input_min, self.input_max, self.output_min, self.output_max = (mx.zeros(()) for _ in range(4))

    def __call__(self, x: mx.array) -> mx.array:
        if not self.clipped:
            return self.linear(x)
        return mx.clip(self.linear(mx.clip(x, self.input_min, self.input_max)), self.output_min, self.output_max)


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.head_width, self.eps = config.head_dim, config.rms_norm_eps
        queries, keys = config.num_attention_heads * self.head_width, config.num_key_value_heads * self.head_width
        for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self[f"{place}_layernorm"] = nn.RMSNorm(width, self.eps)
        self.self_attn = {
            "q_proj": _ClippedLinear(config, width, queries),
            "k_proj": _ClippedLinear(config, width, keys),
            "v_proj": _ClippedLinear(config, width, keys),
            "o_proj": _ClippedLinear(config, queries, width),
            "q_norm": nn.RMSNorm(self.head_width, self.eps),
            "k_norm": nn.RMSNorm(self.head_width, self.eps),
        }
        self.mlp = {
            "gate_proj": _ClippedLinear(config, width, inner),
            "up_proj": _ClippedLinear(config, width, inner),
            "down_proj": _ClippedLinear(config, inner, width),
        }
        self.attend, self.activation = TowerAttention(), TowerGelu()

    def __call__(self, x: mx.array, rotation: Rotation) -> mx.array:
        x = x + self.post_attention_layernorm(self._attention(self.input_layernorm(x), rotation))
        normed = self.pre_feedforward_layernorm(x)
        gated = self.activation(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return x + self.post_feedforward_layernorm(self.mlp["down_proj"](gated))

    def _attention(self, x: mx.array, rotation: Rotation) -> mx.array:
        def heads(name: str) -> mx.array:
            return mx.unflatten(self.self_attn[f"{name}_proj"](x), 1, (-1, self.head_width))

        def turned(name: str) -> mx.array:
            """Each half of a head turns by one axis."""
            return rotation(mx.unflatten(self.self_attn[f"{name}_norm"](heads(name)), 2, (2, -1))).flatten(2)

        values = mx.fast.rms_norm(heads("v"), None, self.eps)
        return self.self_attn["o_proj"](self.attend(turned("q"), turned("k"), values, 1.0))


class _Tower(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = vision = config.vision_config
        check_activation(vision.hidden_activation)
        self.patch_embedder: dict[str, Any] = {
            "input_proj": TowerLinear(3 * vision.patch_size**2, vision.hidden_size, bias=False),
            "position_embedding_table": mx.zeros((2, vision.position_embedding_size, vision.hidden_size)),
        }
        self.encoder = {"layers": [_Layer(vision) for _ in range(vision.num_hidden_layers)]}
        if vision.standardize:
            self.std_bias, self.std_scale = mx.zeros(vision.hidden_size), mx.zeros(vision.hidden_size)
        self.embedding_projection = TowerLinear(vision.hidden_size, config.text_config.hidden_size, bias=False)
        self.embedding_scale = config.text_config.hidden_size**0.5

    @staticmethod
    def name_of(stored: str) -> str | None:
        return stored.partition("vision_tower.")[2] or stored.partition("embed_vision.")[2] or None

    def encode(self, pixels: mx.array, grid: tuple[int, int]) -> Iterator[mx.array]:
        config = self.config
        pool = config.pooling_kernel_size
        rows, columns = np.indices((grid[0] * pool, grid[1] * pool)).reshape(2, -1)
        table = self.patch_embedder["position_embedding_table"]
        x = self.patch_embedder["input_proj"](2 * (pixels[: len(rows)] - 0.5))  # the processor pads to the budget
        x = x + (table[0][mx.array(columns)] + table[1][mx.array(rows)])
        angles = axis_angles(np.stack([columns, rows], axis=1), config.head_dim, config.rope_parameters["rope_theta"])
        rotation = Rotation(angles[:, None])
        for layer in self.encoder["layers"]:
            yield (x := layer(x, rotation))
        pooled = in_squares(x, *grid, pool).astype(mx.float32).mean(axis=1) * config.hidden_size**0.5
        if config.standardize:
            pooled = (pooled - self.std_bias) * self.std_scale
        yield self.embedding_projection(mx.fast.rms_norm(pooled, None, config.rms_norm_eps)) / self.embedding_scale


class Gemma4(VisionFamily):
    processor_class = "Gemma4ImageProcessorPil"
    tower = _Tower

    def plan(self, width: int, height: int, tiles: int) -> Plan:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self.processor.patch_size, self.processor.pooling_kernel_size
        most = min(self.processor.max_soft_tokens, tiles * TILE_PIXELS // (patch * pool) ** 2)
        budget = max((rows for rows in _BUDGETS if rows <= most), default=_BUDGETS[0])
        height, width = get_aspect_ratio_preserving_size(height, width, patch, budget * pool**2, pool)
        return Plan(
            marks=(self.config.boi_token_id, self.config.eoi_token_id),
            grid=(height // (patch * pool), width // (patch * pool)),
            options={"max_soft_tokens": budget},
        )
