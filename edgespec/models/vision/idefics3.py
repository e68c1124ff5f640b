"""Idefics3 and SmolVLM: a picture is cut into tiles, which are followed by a small copy of the whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from edgespec.models.vision.family import Plan, Tower, VisionFamily
from edgespec.models.vision.layers import TowerLinear, in_squares
from edgespec.models.vision.siglip import Siglip, with_linear_patches

_EDGE = "<fake_token_around_image>"
_WHOLE = f"{_EDGE}<global-img>"


def _marks(rows: int, columns: int) -> list[str]:
    tiles = [
        ("\n" if row and not column else "") + f"{_EDGE}<row_{row + 1}_col_{column + 1}>"
        for row in range(rows)
        for column in range(columns)
    ]
    return [*tiles, f"\n\n{_WHOLE}", _EDGE]


class _Tower(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.scale = config.scale_factor
        self.vision = Siglip(config.vision_config)
        self.proj = TowerLinear(config.vision_config.hidden_size * self.scale**2, config.text_config.hidden_size, False)

    @staticmethod
    def name_of(stored: str) -> str | None:
        if "vision_model." in stored:
            return "vision." + stored.partition("vision_model.")[2]
        return stored.partition("connector.modality_projection.")[2] or None

    def adopt(self, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        return with_linear_patches(tensors)

    def encode(self, pixels: mx.array, grid: tuple[int, int]) -> Iterator[mx.array]:
        patches = yield from self.vision(pixels)
        yield self.proj(in_squares(patches, *grid, self.scale).flatten(1))


class Idefics3(VisionFamily):
    processor_class = "Idefics3ImageProcessorPil"
    tower = _Tower

    def plan(self, width: int, height: int, tiles: int) -> Plan:
        vision, tile = self.config.vision_config, self.processor.max_image_size["longest_edge"]
        side = vision.image_size // vision.patch_size // self.config.scale_factor
        edge = self.processor.size["longest_edge"] if self.processor.do_image_splitting else 0
        while edge > tile:
            options = {"size": {"longest_edge": edge}}
            count, rows, columns = self.processor.get_number_of_image_patches(height, width, options)
            if 0 < count <= tiles:
                return Plan(marks=_marks(rows, columns), grid=(side, side), options=options)
            edge = (math.ceil(edge / tile) - 1) * tile
        return Plan(marks=(_WHOLE, _EDGE), grid=(side, side), options={"do_image_splitting": False})

    def parts(self, pixel_values: np.ndarray) -> Sequence[np.ndarray]:
        return list(pixel_values[0])
