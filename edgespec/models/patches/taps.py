"""Reading and steering the hidden states of an mlx-lm model, which has no way to ask for them."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from edgespec.errors import ModelError
from edgespec.models.protocols import FINAL

_EMBEDDINGS = ("embed_tokens", "embeddings", "embedding", "wte", "tok_embeddings", "word_embeddings")
_FINAL_NORMS = ("norm", "embedding_norm", "norm_f", "ln_f", "final_layernorm", "final_norm")


class _Recorder:
    """Stands in for a layer during one pass, keeping what went in and what came out."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __call__(self, x: mx.array, *args: Any, **options: Any) -> Any:
        # New handles, since `x += ...` further on would change the ones that the model holds.
        self.given = copy.copy(x)
        result = self.layer(x, *args, **options)
        self.returned = copy.copy(result[0] if isinstance(result, tuple) else result)
        return result


class Steered(nn.Module):
    """Adds a control vector, the layer's `_direction`, to its output."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = super().__call__(*arguments, **options)
        hidden = result[0] if isinstance(result, tuple) else result
        hidden = (hidden + self["_direction"]).astype(hidden.dtype)
        return (hidden, *result[1:]) if isinstance(result, tuple) else hidden


class Trunk:
    """The part of a model that holds its embedding, its layers and its last norm."""

    def __init__(self, module: nn.Module) -> None:
        # `module.layers` may be a copy, so look for the list that the model really runs.
        first = module.layers[0]
        for part in module.modules():
            for child in part.values():
                if isinstance(child, list) and child and child[0] is first:
                    self.module, self.layers = part, child
                    return
        raise ModelError("This model's hidden states cannot be read, so a trained drafter cannot be used with it.")

    @property
    def embedding(self) -> Any:
        for name in _EMBEDDINGS:
            if name in self.module:
                return self.module[name]
        raise ModelError("This model's embedding cannot be found, so it takes no trained drafter or control vector.")

    @property
    def final_norm(self) -> Any:
        holder, name = self._place(FINAL)
        return holder[name]

    @contextlib.contextmanager
    def tapped(self, taps: Sequence[int]) -> Iterator[list[mx.array]]:
        """After the model has been called in this block, the list holds one [batch, rows, hidden] array per tap."""
        places = {tap: self._place(tap) for tap in taps}
        originals = [(holder, key, holder[key]) for holder, key in places.values()]
        features: list[mx.array] = []
        try:
            for holder, key, layer in originals:
                holder[key] = _Recorder(layer)
            yield features
            recorders = {tap: holder[key] for tap, (holder, key) in places.items()}
            states = [recorders[tap].returned if tap else recorders[tap].given for tap in taps]
            # A model with hyper-connections has several residual streams, and its drafter reads their mean.
            features += [state.mean(axis=2) if state.ndim == 4 else state for state in states]
        finally:
            for holder, key, layer in originals:
                holder[key] = layer

    def _place(self, tap: int) -> tuple[Any, int | str]:
        if tap != FINAL:
            return self.layers, max(0, tap - 1)
        for name in _FINAL_NORMS:
            if name in self.module:
                return self.module, name
        raise ModelError("This model's last norm cannot be found, so this drafter cannot be used with it.")
