"""Running a model through mlx-lm's own definition of it."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import mlx.core as mx

from edgespec.mlx_kernels.exact.plan import Plan
from edgespec.models.caches.layered import LayeredCache, Layout
from edgespec.models.caches.stores import FullStore
from edgespec.models.host import setting
from edgespec.models.patches.attention import SharedLayer, attend_separately
from edgespec.models.patches.embedded import at_positions, call_with_embeddings
from edgespec.models.patches.exact_layers import active_plan
from edgespec.models.patches.taps import Trunk
from edgespec.models.protocols import Output, Rows
from edgespec.notices import notice


class StockRunner:
    """Decoding sequences share a call of the model if every layer is plain full attention, and take turns otherwise.

    A chunk of a prompt always has a call of its own, since the others would be padded to its length.
    """

    def __init__(self, layout: Layout, plan: Plan | None = None) -> None:
        self._layout, self._plan = layout, plan
        self._shares = all(isinstance(layer, FullStore) for layer in self.new_cache().layers)
        if self._shares:
            attend_separately(layout.module)

    @property
    def pads(self) -> bool:
        return self._shares

    def new_cache(self) -> LayeredCache:
        return LayeredCache(self._layout)

    def following(self, plan: Plan) -> "StockRunner":
        """A runner in which a decoding row's logits do not depend on the rows beside it."""
        return StockRunner(self._layout, plan)

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = ()) -> Output:
        """Decoding rows follow the plan for exact rows, if there is one. A prompt's take MLX's wide kernels."""
        decoding = [rows for rows in batch if _is_plain(rows)]
        with setting(active_plan, self._plan):
            shared = self._together(decoding, taps) if self._shares and len(decoding) > 1 else None
        logits, features = [], []
        for rows in batch:
            if shared and _is_plain(rows):
                scores, hidden = shared.pop(0)
            else:
                own_plan = None if rows.prefill else self._plan
                with setting(active_plan, own_plan), at_positions(self._layout.module, rows.positions):
                    scores, hidden = self._call(rows.tokens[None], _layers(rows), taps, rows.embeddings)[0]
            count = rows.tokens.size
            cast(LayeredCache, rows.cache).advance(count)
            if rows.scored:
                logits.append(scores if len(scores) == rows.scored else scores[count - rows.scored : count])
            if hidden is not None:
                features.append(hidden[:count])
        return Output(mx.concatenate(logits) if logits else None, mx.concatenate(features) if features else None)

    def _together(self, batch: Sequence[Rows], taps: Sequence[int]) -> list[tuple[mx.array, mx.array | None]] | None:
        counts = [rows.tokens.size for rows in batch]
        marks = [rows.cache.mark() for rows in batch]
        tokens = mx.stack([mx.pad(rows.tokens, (0, max(counts) - rows.tokens.size)) for rows in batch])
        offsets = mx.array([mark.length for mark in marks])
        layers = [SharedLayer(stores, counts, offsets) for stores in zip(*map(_layers, batch), strict=True)]
        try:
            return self._call(tokens, layers, taps)
        except (TypeError, ValueError, AttributeError):
            notice("This model cannot run several sequences in one pass, so they take turns.")
            self._shares = False
            for rows, mark in zip(batch, marks, strict=True):
                rows.cache.restore(mark)
            return None

    def _call(
        self, tokens: mx.array, layers: list[Any], taps: Sequence[int], embeddings: mx.array | None = None
    ) -> list[tuple[mx.array, mx.array | None]]:
        """Each sequence's logits and features."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._layout.backend.ops())
            tapped = stack.enter_context(self._trunk.tapped(taps)) if taps else []
            module = self._layout.module
            logits = (
                module(tokens, cache=layers) if embeddings is None else call_with_embeddings(module, embeddings, layers)
            )
        features = mx.concatenate(tapped, axis=-1) if taps else None
        if len(tokens) == 1:  # a view, where indexing would be a gather
            return [(logits.squeeze(0), None if features is None else features.squeeze(0))]
        return [(logits[i], None if features is None else features[i]) for i in range(tokens.shape[0])]

    @cached_property
    def _trunk(self) -> Trunk:
        return Trunk(self._layout.module)


def _is_plain(rows: Rows) -> bool:
    """Whether they can share a call."""
    return not rows.prefill and rows.embeddings is None and rows.positions is None


def _layers(rows: Rows) -> list[Any]:
    return cast(LayeredCache, rows.cache).layers
