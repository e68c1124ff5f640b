"""What a family of models that see must say about itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from mlx import nn

TILE_PIXELS = 512 * 512  # what a tile stands for in the families that do not cut a picture up


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How one picture enters a prompt: one or more parts, with marks before, between and after them."""

    marks: Sequence[str | int]  # each is text, or one token
    grid: tuple[int, int]  # the height and width of each part, in rows of the prompt
    options: Mapping[str, Any] = field(default_factory=dict)  # for the image processor


class Tower(nn.Module):
    """A vision encoder with its projector. Its parameters are named as a checkpoint's are, after `name_of`."""

    @staticmethod
    def name_of(stored: str) -> str | None:
        """Our name for a tensor of a checkpoint, or None if it is not the tower's."""
        raise NotImplementedError

    def adopt(self, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        """Bring the tensors to our shapes."""
        return tensors

    def encode(self, pixels: mx.array, grid: tuple[int, int]) -> Iterator[mx.array]:
        """Yields after each layer, so that the caller can stop. Last come the part's embeddings, [rows, hidden].

        They are in the units of the text model's embedding table, before any scale that the model applies.
        """
        raise NotImplementedError


class VisionFamily:
    """`config` and `processor` are transformers' objects for the model, which know the defaults that files omit."""

    processor_class: ClassVar[str]  # a name in transformers
    tower: ClassVar[Any]  # its kind of `Tower`, which is made from the config
    padding = ""  # text on both sides of a picture, which may share a token with its neighbours
    three_axes = False  # whether a picture's rows have positions in height and width

    def __init__(self, config: Any, processor: Any) -> None:
        self.config, self.processor = config, processor

    @property
    def marker(self) -> int:
        """The token that the chat template writes for a picture."""
        return self.placeholder

    @property
    def placeholder(self) -> int:
        """The token of each of a picture's rows."""
        return self.config.image_token_id

    def plan(self, width: int, height: int, tiles: int) -> Plan:
        """For a picture of this size, in no more than `tiles` tiles."""
        raise NotImplementedError

    def parts(self, pixel_values: np.ndarray) -> Sequence[np.ndarray]:
        """What the tower is given for each part, from what the image processor made of one picture."""
        return list(pixel_values)
