"""Quantizing a model's layers to MLX's affine format."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten

from edgespec.mlx_kernels.backend import native
from edgespec.models.backends import current_backend
from edgespec.models.families import family_of
from edgespec.models.patches.native_layers import GROUPS

# Raised whenever the same weights would be quantized differently.
VERSION = 1

# At 4 bits the embedding and the head lose more than the other layers, and keep 8.
_SENSITIVE = ("embed_tokens", "lm_head")


def quantize(module: nn.Module, bits: int) -> None:
    """Quantize the layers that can be, in place and one at a time. Those that already are stay as they are."""
    for layer in quantized_layers(module, bits).values():
        mx.eval(layer.parameters())


def quantized_layers(module: nn.Module, bits: int) -> dict[str, nn.Module]:
    """Replace each layer by its quantized form, and return those by path. Evaluating one frees its float weights."""
    layers, is_native = {}, current_backend().native
    for path, source, scheme in _plan(module, bits):
        layer = layers[path] = source.to_quantized(**scheme)
        if is_native and layer.mode == "affine" and layer.bits in (4, 6, 8) and layer.group_size in GROUPS:
            layer.weight, layer.scales, layer.biases = native().quantize(source.weight, layer.group_size, layer.bits)
    if layers:
        module.update_modules(tree_unflatten(list(layers.items())))
    return layers


def leaves(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that hold no others, by path."""
    return dict(tree_flatten(module.leaf_modules(), is_leaf=nn.Module.is_module))


def _plan(module: nn.Module, bits: int) -> Iterator[tuple[str, nn.Module, dict[str, Any]]]:
    """Paths, layers and arguments of `to_quantized`. mlx-lm's models opt in and out through these two attributes."""
    predicate = getattr(module, "quant_predicate", None) or (lambda path, layer: True)
    for path, layer in leaves(module).items():
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % 32:
            continue
        if path.endswith("embed_tokens") and family_of(module).float_embedding:
            continue
        width = layer.weight.shape[-1]
        kept_bits = 8 if bits == 4 and path.endswith(_SENSITIVE) else bits
        # At 4 bits, groups of 64 lose more than llama.cpp's Q4_0 does.
        scheme = {"group_size": 32 if kept_bits == 4 or width % 64 else 64, "bits": kept_bits}
        if choice := predicate(path, layer):
            scheme |= choice if isinstance(choice, dict) else {}
            if width % scheme["group_size"] == 0:
                yield path, layer, scheme
