"""Giving an mlx-lm model rows of embeddings, with positions and masks that it has no arguments for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from edgespec.models.families import family_of
from edgespec.models.patches.taps import Trunk

# From the index of a first row and the one after a last, to [3, rows] positions, or None if they are the indices.
Locate = Callable[[int, int], np.ndarray | None]


def call_with_embeddings(module: nn.Module, embeddings: mx.array, stores: list[Any]) -> mx.array:
    """The logits of one sequence's [rows, hidden] embeddings, which are all of one picture."""
    if reads_pictures_whole(module):
        everywhere = family_of(module).sees_ahead == "everywhere"
        stores = [_SeeingAhead(store) if everywhere or hasattr(store, "max_size") else store for store in stores]
    padding = mx.zeros((1, len(embeddings)), mx.int32)  # Gemma 4 looks up each layer's own inputs by these
    dtype = Trunk(module).embedding(padding).dtype  # or the cache would take the type of the tower's rows
    return module(padding, cache=stores, input_embeddings=embeddings[None].astype(dtype))


def at_positions(module: nn.Module, positions: np.ndarray | None) -> contextlib.AbstractContextManager[None]:
    """The block in which to call the model for one sequence's rows."""
    if positions is None:
        return contextlib.nullcontext()
    return positioned(module.layers, lambda start, end: positions, rope_sections(module))


def reads_pictures_whole(module: nn.Module) -> bool:
    """Whether the rows of a picture see each other in any of the model's layers."""
    if family_of(module).sees_ahead == "in windows":  # only some models of such a family do
        return module.args.text_config.get("use_bidirectional_attention") == "vision"
    return family_of(module).sees_ahead == "everywhere"


def rope_sections(module: nn.Module) -> Sequence[int] | None:
    """How many of RoPE's frequencies follow time, height and width, for a model whose positions have these axes."""
    if not (usual := family_of(module).rope_sections):
        return None
    rope: dict[str, Any] = module.language_model.args.rope_parameters or {}
    return rope.get("mrope_section", usual)


def rope_axes(frequencies: np.ndarray, sections: Sequence[int]) -> np.ndarray:
    """The axis that each frequency follows, by its index. Height and width take turns until each has its share."""
    axes = frequencies % 3
    return np.where(frequencies < 3 * np.array(sections[:3])[axes], axes, 0)


@contextlib.contextmanager
def positioned(layers: Sequence[nn.Module], locate: Locate, sections: Sequence[int] | None) -> Iterator[None]:
    """In this block the layers turn rows by their positions, and not their indices. Without `sections`, by time."""
    attentions = [layer.self_attn for layer in layers if "rope" in layer.get("self_attn", ())]
    ropes = [attention.rope for attention in attentions]
    try:
        for attention, rope in zip(attentions, ropes, strict=True):
            attention["rope"] = _PositionedRope(rope, locate, sections)
        yield
    finally:
        for attention, rope in zip(attentions, ropes, strict=True):
            attention["rope"] = rope


class _PositionedRope:
    def __init__(self, rope: nn.Module, locate: Locate, sections: Sequence[int] | None) -> None:
        self._rope, self._locate, self._sections = rope, locate, sections

    def __call__(self, x: mx.array, offset: int = 0) -> mx.array:
        """x is [1, heads, rows, width]."""
        positions = self._locate(offset, offset + x.shape[2])
        if positions is None:
            return self._rope(x, offset=offset)
        if (positions == positions[0, 0] + np.arange(x.shape[2])).all():
            return self._rope(x, offset=int(positions[0, 0]))
        turned = self._by_row(x, positions[0])
        for axis in (1, 2) if self._sections else ():
            turned = mx.where(self._follows(axis, x.shape[3]), self._by_row(x, positions[axis]), turned)
        return turned

    def _by_row(self, x: mx.array, positions: np.ndarray) -> mx.array:
        """RoPE takes an offset for each sequence of a batch, so each row is made one."""
        return self._rope(x.swapaxes(0, 2), offset=mx.array(positions, mx.int32)).swapaxes(0, 2)

    def _follows(self, axis: int, width: int) -> mx.array:
        """Which numbers of a head an axis turns."""
        assert self._sections
        return mx.array(rope_axes(np.arange(width) % (self._rope.dims // 2), self._sections) == axis)


class _SeeingAhead:
    """Stands in for a layer's store during a pass whose rows see the later ones too."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def make_mask(self, count: int, window_size: int | None = None, return_array: bool = False) -> mx.array | None:
        if count == 1:
            return self._store.make_mask(count, window_size=window_size, return_array=return_array)
        causal = self._store.make_mask(count, window_size=window_size, return_array=True)
        return causal | (mx.arange(count)[:, None] < mx.arange(count - causal.shape[-1], count))
