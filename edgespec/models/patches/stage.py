"""Cutting an mlx-lm model down to one stage: the layers that one rank of a split runs.

What is left is a smaller model that runs by itself, so loading, caches and checks treat it as they do any other.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten

from edgespec.mlx_kernels.backend import native
from edgespec.models.families import family_of
from edgespec.models.patches.native_layers import Native
from edgespec.models.patches.taps import Trunk

# While it is set: the residual stream, [batch, rows, hidden], as the absent layers left it on their own ranks.
entering: ContextVar[mx.array | None] = ContextVar("entering", default=None)


@dataclass(frozen=True)
class Stage:
    """The part of a model that this process loads. The first stage also has the embedding and the head."""

    layers: range | None = None  # None for the whole model
    nbytes: int = 0  # of its weights
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # every rank's value, in order, through JSON

    @property
    def is_first(self) -> bool:
        return not (self.layers and self.layers.start)

    def everywhere(self, holds: object) -> bool:
        """Whether something holds on every rank. All must ask, in the same order."""
        return all(self.gather(bool(holds)))

    def selector(self, module: nn.Module) -> Callable[[str], bool]:
        """Says whether the stage has the layer at a path of this module."""
        elsewhere = tuple(f"{path}." for path in self._elsewhere(module))
        return lambda path: not f"{path}.".startswith(elsewhere)

    def cut(self, module: nn.Module) -> None:
        """Put stand-ins in place of all that other ranks have, and let go of its arrays."""
        for path, part in self._elsewhere(module).items():
            module.update_modules(tree_unflatten([(path, _stand_in(module, path, part))]))
            for layer in part.modules():
                for name in [name for name, value in layer.items() if isinstance(value, mx.array)]:
                    del layer[name]

    def _elsewhere(self, module: nn.Module) -> dict[str, nn.Module]:
        if self.layers is None:
            return {}
        parts = [layer for index, layer in enumerate(module.layers) if index not in self.layers]
        if not self.is_first:
            parts += [Trunk(module).embedding, *(part["lm_head"] for part in module.modules() if "lm_head" in part)]
        return {path: part for path, part in module.named_modules() if any(part is each for each in parts)}


WHOLE = Stage()


class Absent(nn.Module):
    """Stands in for a layer that another rank runs. Models read its attributes to choose masks and caches."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["_layer"] = layer  # and not an item, where MLX would look for parameters
        self._extras = family_of(layer).layer_extras

    def __getattr__(self, name: str) -> Any:
        if "_layer" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["_layer"], name)

    def __call__(self, x: mx.array, *arguments: Any, **options: Any) -> Any:
        hidden = x if (given := entering.get()) is None else given
        return (hidden, *[None] * self._extras) if self._extras else hidden


class _AbsentEmbedding(Native):
    """Its rows serve only the checks of a stage, which need them to differ from token to token."""

    def __init__(self, like: mx.array) -> None:
        super().__init__()
        self._width, self._dtype = like.shape[-1], like.dtype

    @property
    def weight(self) -> mx.array:
        return self(mx.arange(self._width))

    @property
    def matrix(self) -> Any:
        return native().Weights(self(mx.arange(native().PANEL)))

    def __call__(self, ids: mx.array) -> mx.array:
        return mx.sin((ids[..., None] + 1) * mx.arange(1, self._width + 1)).astype(self._dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        return x


class _AbsentHead(_AbsentEmbedding):
    def __call__(self, x: mx.array) -> mx.array:
        return x

    @property
    def matrix(self) -> Any:
        return native().Weights(mx.zeros((native().PANEL, self._width), self._dtype))


def own_layers(module: nn.Module) -> range:
    """The indices of the layers that are not absent."""
    own = [index for index, layer in enumerate(module.layers) if not isinstance(layer, Absent)]
    return range(own[0], own[-1] + 1)


@contextlib.contextmanager
def without_layers(trunk: Trunk) -> Iterator[None]:
    """In this block every layer is absent, so a call of the model runs only what follows them."""
    layers = trunk.layers.copy()
    trunk.layers[:] = [layer if isinstance(layer, Absent) else Absent(layer) for layer in layers]
    try:
        yield
    finally:
        trunk.layers[:] = layers


def _stand_in(module: nn.Module, path: str, part: nn.Module) -> nn.Module:
    if any(part is layer for layer in module.layers):
        return Absent(part)
    row = Trunk(module).embedding(mx.array([0]))  # never evaluated
    return _AbsentHead(row) if path.endswith("lm_head") else _AbsentEmbedding(row)
