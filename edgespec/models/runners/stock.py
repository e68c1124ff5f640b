"""Running a model through mlx-lm's own definition of it."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import mlx.core as mx

from edgespec.mlx_kernels.exact.plan import Plan
from edgespec.models.caches.layered import LayeredCache, Layout
from edgespec.models.caches.stores import FullStore
from edgespec.models.host import setting
from edgespec.models.patches.attention import SharedLayer, attend_separately
from edgespec.models.patches.embedded import at_positions, call_with_embeddings
from edgespec.models.patches.exact_layers import active_plan
from edgespec.models.patches.stage import entering, own_layers, without_layers
from edgespec.models.patches.taps import Trunk
from edgespec.models.protocols import Output, Rows
from edgespec.notices import notice


class _Results(NamedTuple):
    """One sequence's part of a call, perhaps with rows of padding."""

    logits: mx.array
    features: mx.array | None
    hidden: mx.array | None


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

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = (), *, hands_on: bool = False) -> Output:
        """Decoding rows follow the plan for exact rows, if there is one. A prompt's take MLX's wide kernels."""
        decoding = [rows for rows in batch if _is_plain(rows)]
        with setting(active_plan, self._plan):
            shared = self._together(decoding, taps, hands_on) if self._shares and len(decoding) > 1 else None
        logits, features, streams = [], [], []
        for rows in batch:
            scores, tapped, hidden = shared.pop(0) if shared and _is_plain(rows) else self._alone(rows, taps, hands_on)
            count = rows.tokens.size
            cast(LayeredCache, rows.cache).advance(count)
            if rows.scored:
                logits.append(scores if len(scores) == rows.scored else scores[count - rows.scored : count])
            if tapped is not None:
                features.append(tapped[:count])
            if hidden is not None:
                streams.append(hidden[:count])
        return Output(*(mx.concatenate(parts) if parts else None for parts in (logits, features, streams)))

    def head(self, hidden: mx.array) -> mx.array:
        with setting(active_plan, self._plan), without_layers(self._trunk), setting(entering, hidden[None]):
            return self._call(mx.zeros((1, len(hidden)), mx.int32), self._unwritten, (), False)[0].logits

    def final_norm(self, hidden: mx.array) -> mx.array:
        with self._layout.backend.ops():
            return self._trunk.final_norm(hidden)

    def _alone(self, rows: Rows, taps: Sequence[int], hands_on: bool) -> _Results:
        with (
            setting(active_plan, None if rows.prefill else self._plan),
            at_positions(self._layout.module, rows.positions),
            setting(entering, None if rows.hidden is None else rows.hidden[None]),
        ):
            return self._call(rows.tokens[None], _layers(rows), taps, hands_on, rows.embeddings)[0]

    def _together(self, batch: Sequence[Rows], taps: Sequence[int], hands_on: bool) -> list[_Results] | None:
        counts = [rows.tokens.size for rows in batch]
        marks = [rows.cache.mark() for rows in batch]
        tokens = _stacked([rows.tokens for rows in batch])
        streams = [rows.hidden for rows in batch if rows.hidden is not None]
        offsets = mx.array([mark.length for mark in marks])
        layers = [SharedLayer(stores, counts, offsets) for stores in zip(*map(_layers, batch), strict=True)]
        try:
            with setting(entering, _stacked(streams) if streams else None):
                return self._call(tokens, layers, taps, hands_on)
        except (TypeError, ValueError, AttributeError):
            notice("This model cannot run several sequences in one pass, so they take turns.")
            self._shares = False
            for rows, mark in zip(batch, marks, strict=True):
                rows.cache.restore(mark)
            return None

    def _call(
        self,
        tokens: mx.array,
        layers: list[Any],
        taps: Sequence[int],
        hands_on: bool,
        embeddings: mx.array | None = None,
    ) -> list[_Results]:
        module = self._layout.module
        wanted = [*taps, self._last_tap] if hands_on else taps
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._layout.backend.ops())
            tapped = stack.enter_context(self._trunk.tapped(wanted)) if wanted else []
            logits = (
                module(tokens, cache=layers) if embeddings is None else call_with_embeddings(module, embeddings, layers)
            )
        hidden = tapped.pop() if hands_on else None
        features = mx.concatenate(tapped, axis=-1) if taps else None
        return [_Results(*(_of_sequence(each, i) for each in (logits, features, hidden))) for i in range(len(tokens))]

    @cached_property
    def _last_tap(self) -> int:
        return own_layers(self._layout.module).stop

    @cached_property
    def _unwritten(self) -> list[Any]:
        """For a call in which no layer runs. The model still makes its masks from them."""
        return self.new_cache().layers

    @cached_property
    def _trunk(self) -> Trunk:
        return Trunk(self._layout.module)


def _is_plain(rows: Rows) -> bool:
    """Whether they can share a call."""
    return not rows.prefill and rows.embeddings is None and rows.positions is None


def _stacked(parts: list[mx.array]) -> mx.array:
    """Sequences' rows as one batch, padded to the longest."""
    longest = max(map(len, parts))
    return mx.stack([mx.pad(part, [(0, longest - len(part)), *[(0, 0)] * (part.ndim - 1)]) for part in parts])


def _of_sequence(batch: Any, index: int) -> Any:
    if batch is None:
        return None
    return batch.squeeze(0) if len(batch) == 1 else batch[index]  # a view, where indexing would be a gather


def _layers(rows: Rows) -> list[Any]:
    return cast(LayeredCache, rows.cache).layers
