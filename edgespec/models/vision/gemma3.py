"""Gemma 3: a picture is squeezed into one square, whose patches are averaged down to a fixed number of rows."""

import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from edgespec.models.vision.family import Plan, Tower, VisionFamily
from edgespec.models.vision.layers import TowerLinear, in_squares
from edgespec.models.vision.siglip import Siglip, with_linear_patches


class _Tower(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, hidden = config.vision_config.hidden_size, config.text_config.hidden_size
        self.vision = Siglip(config.vision_config)
        self.mm_soft_emb_norm = nn.RMSNorm(width, config.vision_config.layer_norm_eps)
        self.proj = TowerLinear(width, hidden, bias=False)
        self.embedding_scale = mx.array(hidden**0.5, mx.bfloat16).item()  # rounded as the text model rounds it

    @staticmethod
    def name_of(stored: str) -> str | None:
        if "vision_tower." in stored:
            return "vision." + stored.partition("vision_tower.")[2].removeprefix("vision_model.")
        return stored.partition("multi_modal_projector.")[2] or None

    def adopt(self, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        tensors = with_linear_patches(tensors)
        tensors["proj.weight"] = tensors.pop("mm_input_projection_weight").T
        tensors["mm_soft_emb_norm.weight"] = 1 + tensors["mm_soft_emb_norm.weight"].astype(mx.float32)
        return tensors

    def encode(self, pixels: mx.array, grid: tuple[int, int]) -> Iterator[mx.array]:
        patches = yield from self.vision(pixels)
        pooled = in_squares(patches, *grid, self.vision.side // grid[0]).astype(mx.float32).mean(axis=1)
        yield self.proj(self.mm_soft_emb_norm(pooled)) / self.embedding_scale


class Gemma3(VisionFamily):
    processor_class = "Gemma3ImageProcessorPil"
    tower = _Tower
    padding = "\n\n"

    @property
    def marker(self) -> int:
        return self.config.boi_token_id

    def plan(self, width: int, height: int, tiles: int) -> Plan:
        side = math.isqrt(self.config.mm_tokens_per_image)
        marks = self.config.boi_token_id, self.config.eoi_token_id
        return Plan(marks=marks, grid=(side, side), options={"do_pan_and_scan": False})
