"""Qwen3.5: a picture keeps its shape, and its rows have positions in height and width."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from edgespec.errors import InputError
from edgespec.models.vision.family import TILE_PIXELS, Plan, Tower, VisionFamily
from edgespec.models.vision.layers import (
    Rotation,
    TowerAttention,
    TowerGelu,
    TowerLinear,
    TowerNorm,
    axis_angles,
    check_activation,
)

_EPSILON = 1e-6
_LONGEST_RATIO = 200  # of a picture's sides


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_heads
        self.norm1, self.norm2 = TowerNorm(width, _EPSILON), TowerNorm(width, _EPSILON)
        self.attn = {"qkv": TowerLinear(width, 3 * width), "proj": TowerLinear(width, width)}
        self.mlp = {"linear_fc1": TowerLinear(width, inner), "linear_fc2": TowerLinear(inner, width)}
        self.attend, self.activation = TowerAttention(), TowerGelu()

    def __call__(self, x: mx.array, rotation: Rotation) -> mx.array:
        queries, keys, values = mx.unflatten(self.attn["qkv"](self.norm1(x)), 1, (3, self.heads, -1)).swapaxes(0, 1)
        x = x + self.attn["proj"](self.attend(rotation(queries), rotation(keys), values, keys.shape[-1] ** -0.5))
        return x + self.mlp["linear_fc2"](self.activation(self.mlp["linear_fc1"](self.norm2(x))))


class _Tower(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config = config.vision_config
        check_activation(config.hidden_act)
        width, merged = config.hidden_size, config.hidden_size * config.spatial_merge_size**2
        self.patch_embed = {"proj": TowerLinear(3 * config.temporal_patch_size * config.patch_size**2, width)}
        self.pos_embed = nn.Embedding(config.num_position_embeddings, width)
        self.blocks = [_Layer(config) for _ in range(config.depth)]
        self.merger = {
            "norm": TowerNorm(width, _EPSILON),
            "linear_fc1": TowerLinear(merged, merged),
            "linear_fc2": TowerLinear(merged, config.out_hidden_size),
        }

    @staticmethod
    def name_of(stored: str) -> str | None:
        return stored.partition("visual.")[2] or stored.partition("vision_tower.")[2] or None

    def adopt(self, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        """The patches come with their channels first, as PyTorch stores the convolution and MLX does not."""
        kernel = tensors["patch_embed.proj.weight"]
        kernel = mx.moveaxis(kernel, -1, 1) if kernel.shape[-1] == 3 else kernel
        return tensors | {"patch_embed.proj.weight": kernel.flatten(1)}

    def encode(self, pixels: mx.array, grid: tuple[int, int]) -> Iterator[mx.array]:
        config, merge = self.config, self.config.spatial_merge_size
        shape = np.array(grid) * merge
        # The processor puts the patches that are merged into one row side by side.
        squares = np.indices(tuple(shape)).reshape(2, grid[0], merge, grid[1], merge)
        coordinates = squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        x = self.patch_embed["proj"](pixels)
        x = x + self._places(coordinates / np.maximum(shape - 1, 1)).astype(x.dtype)
        angles = axis_angles(coordinates, config.hidden_size // config.num_heads, config.rope_parameters["rope_theta"])
        rotation = Rotation(angles.reshape(len(angles), 1, -1))
        for layer in self.blocks:
            yield (x := layer(x, rotation))
        merged = self.merger["norm"](x).reshape(grid[0] * grid[1], -1)
        yield self.merger["linear_fc2"](nn.gelu(self.merger["linear_fc1"](merged)))

    def _places(self, fractions: np.ndarray) -> mx.array:
        """The learnt square of position embeddings, interpolated at [patches, 2] points between 0 and 1."""
        side = math.isqrt(self.config.num_position_embeddings)
        points = fractions * (side - 1)
        total = mx.zeros(())
        for step in ((0, 0), (0, 1), (1, 0), (1, 1)):
            corners = np.floor(points).astype(np.int32) + step
            weights = (1 - abs(points - corners)).prod(axis=1, keepdims=True)
            rows, columns = np.minimum(corners, side - 1).T
            total = total + mx.array(weights, mx.float32) * self.pos_embed(mx.array(rows * side + columns))
        return total


class Qwen35(VisionFamily):
    processor_class = "Qwen2VLImageProcessorPil"
    tower = _Tower
    three_axes = True

    def plan(self, width: int, height: int, tiles: int) -> Plan:
        if max(width, height) > _LONGEST_RATIO * min(width, height):
            raise InputError(f"This model takes no picture over {_LONGEST_RATIO} times as long as it is wide. Crop it.")
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = self.processor.patch_size * self.processor.merge_size
        most = min(self.processor.size["longest_edge"], tiles * TILE_PIXELS)
        least = min(self.processor.size["shortest_edge"], most)
        height, width = smart_resize(height, width, side, least, most)
        options = {"size": {"shortest_edge": least, "longest_edge": most}}
        return Plan(marks=("", ""), grid=(height // side, width // side), options=options)  # the template has marks

    def parts(self, pixel_values: np.ndarray) -> Sequence[np.ndarray]:
        return [pixel_values]
