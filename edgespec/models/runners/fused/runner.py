"""The runner, which hands a pass to the native extension."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np
from mlx import nn

import edgespec.models.runners.fused.stacks as stacks
from edgespec.mlx_kernels.backend import native
from edgespec.models.caches.paged import PagedCache
from edgespec.models.families import family_of
from edgespec.models.protocols import FINAL, ROUND_ROWS, Output, Rows
from edgespec.models.runners.fused.layers import Layer, Stack


class Part(NamedTuple):
    """One sequence's rows, as the extension takes them."""

    tokens: mx.array
    scored: int
    position: int
    pages: list[list[mx.array]]  # of each pool
    written: mx.array
    state: mx.array | None
    taped: bool  # whether some of the rows may be kept and the rest dropped
    embeddings: mx.array | None
    positions: list[int]  # [3 × rows], or none
    hidden: mx.array | None


class FusedRunner:
    pads = False

    def __init__(self, stack: Stack, directions: mx.array | None = None, kv_bits: int = 0) -> None:
        self._stack, self._model = stack, native().FusedModel(stack, directions, kv_bits)
        self._empty = PagedCache(self._model)
        mx.eval(self._empty.arrays())  # every cache shares them, on whichever thread
        self.run([Rows(mx.array([0, 0]), probe := self.new_cache(), 0)])  # never evaluated
        self._empty.tape_row_bytes = 0 if probe.tape is None else probe.tape.nbytes // 2

    def new_cache(self) -> PagedCache:
        return self._empty.fork()

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = (), *, hands_on: bool = False) -> Output:
        parts = [_part(rows) for rows in batch]
        logits, features, hidden, written, *recurrent = self._model.step(parts, taps, hands_on)
        for rows, part in zip(batch, parts, strict=True):
            state = None if part.state is None else recurrent.pop(0)
            tape = recurrent.pop(0) if part.taped else None
            cast(PagedCache, rows.cache).advance(part.tokens.size, part.pages, written, state, tape)
        return Output(logits if logits.size else None, features if taps else None, hidden if hands_on else None)

    def head(self, hidden: mx.array) -> mx.array:
        return cast(mx.array, self._after_layers(hidden, len(hidden), ()).logits)

    def final_norm(self, hidden: mx.array) -> mx.array:
        return cast(mx.array, self._after_layers(hidden, 0, [FINAL]).features)

    def _after_layers(self, hidden: mx.array, scored: int, taps: Sequence[int]) -> Output:
        runner = self._without_layers
        return runner.run([Rows(mx.zeros(len(hidden), mx.int32), runner.new_cache(), scored, hidden=hidden)], taps)

    @cached_property
    def _without_layers(self) -> "FusedRunner":
        return FusedRunner(replace(self._stack, layers=[Layer([])]))


def fused_runner(
    module: nn.Module, directions: np.ndarray | None = None, kv_bits: int | None = None
) -> FusedRunner | None:
    """A runner that shares an accelerated model's weights, or None if the model has a part that is not fused.

    `directions`, [layers, hidden], are added to the layers' outputs.
    """
    if not (describer := family_of(module).fused):
        return None
    try:
        stack = getattr(stacks, describer)(module)
    except stacks.NotFusedError:
        return None
    if directions is None:
        return FusedRunner(stack, None, kv_bits or 0)
    is_own = np.array([bool(layer.sublayers) for layer in stack.layers])  # or every stage would add them all
    return FusedRunner(stack, mx.array(directions * is_own[:, None]), kv_bits or 0)


def _part(rows: Rows) -> Part:
    cache, count = cast(PagedCache, rows.cache), rows.tokens.size
    return Part(
        tokens=rows.tokens,
        scored=rows.scored,
        position=cache.length,
        pages=cache.pages_for(count),
        written=cache.written,
        state=cache.state,
        taped=cache.state is not None and not rows.prefill and 1 < count <= ROUND_ROWS,
        embeddings=rows.embeddings,
        positions=[] if rows.positions is None else rows.positions.ravel().tolist(),
        hidden=rows.hidden,
    )
