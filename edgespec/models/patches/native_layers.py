"""Layers whose matrix products run on the native kernels."""

from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear

from edgespec.mlx_kernels.backend import native
from edgespec.models.patches import mix_in

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)


class Native(nn.Module):
    """A layer around one `matrix`, or a stack of them. Its `adopt` takes over the weights, and evaluates nothing."""


class _Float(Native):
    """Float weights are read in MLX's own layout."""

    @property
    def matrix(self) -> Any:
        return native().Weights(self["weight"].flatten(0, -2), bias=self.get("bias"))

    @staticmethod
    def covers(layer: nn.Module) -> bool:
        return native().covers(layer.weight) and _whole_panels(layer)

    def adopt(self) -> None:
        # mlx-lm transposes or splits some checkpoints' weights, and such a view would be copied at every call.
        self.weight = mx.contiguous(self["weight"])


class _Packed(Native):
    """Quantized weights are held in the kernels' layout only. MLX's is worked out for whoever asks."""

    @property
    def matrix(self) -> Any:
        return native().Weights(self["factors"], self["codes"], self.get("bias"), self._outputs, self.group_size)

    @staticmethod
    def covers(layer: nn.Module) -> bool:
        affine = layer.mode == "affine" and layer.bits in BITS and layer.group_size in GROUPS
        return (affine or layer.mode == "mxfp4") and _whole_panels(layer)

    def adopt(self) -> None:
        codes, scales = (self.pop(name).flatten(0, -2) for name in ("weight", "scales"))
        biases = self.pop("biases").flatten(0, -2).astype(scales.dtype) if self.mode == "affine" else None
        self._outputs = codes.shape[0]
        self.factors, self.codes = native().pack(codes, scales, biases, self.group_size, self.bits)

    def _unpacked(self, index: int) -> mx.array:
        array = self.matrix.unpack()[index]
        return mx.unflatten(array, 0, (self._experts, -1)) if self._experts else array

    weight = property(lambda self: self._unpacked(0))
    scales = property(lambda self: self._unpacked(1))
    biases = property(lambda self: self._unpacked(2) if self.mode == "affine" else None)


def _whole_panels(layer: nn.Module) -> bool:
    return layer.weight.ndim == 2 or layer.weight.shape[1] % native().PANEL == 0


class _Linear(Native):
    def __call__(self, x: mx.array) -> mx.array:
        return self.matrix.matmul(x)


class _Embedding(Native):
    def __call__(self, x: mx.array) -> mx.array:
        return self.matrix.embed(x)

    def as_linear(self, x: mx.array) -> mx.array:
        return self.matrix.matmul(x)


class _Experts(Native):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """x is [..., rows, inputs], and its leading axes are broadcast against the indices."""
        shape = (*mx.broadcast_shapes(x.shape[:-2], indices.shape), x.shape[-2])
        experts = mx.broadcast_to(indices[..., None], shape)
        return self.matrix.matmul(mx.broadcast_to(x, (*shape, x.shape[-1])), experts, self._experts)


class _LoRA(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        return self.linear(x) + _low_rank(self, x)


class _DoRA(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        bias = self.linear.get("bias", 0)
        return self._gain.astype(x.dtype) * (self.linear(x) - bias + _low_rank(self, x)) + bias


def _low_rank(layer: nn.Module, x: mx.array) -> mx.array:
    narrow = native().Weights(layer.lora_a.T).matmul(x)
    return (layer.scale * native().Weights(layer.lora_b.T).matmul(narrow)).astype(x.dtype)


# How each kind of layer holds its weights, and what it does with them
_MIXINS: dict[type, tuple[Any, type]] = {
    nn.Linear: (_Float, _Linear),
    nn.Embedding: (_Float, _Embedding),
    SwitchLinear: (_Float, _Experts),
    nn.QuantizedLinear: (_Packed, _Linear),
    nn.QuantizedEmbedding: (_Packed, _Embedding),
    QuantizedSwitchLinear: (_Packed, _Experts),
}


def convert(layer: nn.Module) -> None:
    """Make this one layer native if the kernels cover it. A subclass may do anything, and is left alone."""
    weights, operation = _MIXINS.get(type(layer), (None, Native))
    if weights and weights.covers(layer):
        layer._experts = layer.weight.shape[0] if layer.weight.ndim == 3 else None
        mix_in(layer, weights, operation)
        layer.adopt()
    elif type(layer) is LoRALinear:
        mix_in(layer, _LoRA)
    elif type(layer) is DoRALinear:
        # mlx-lm works this out again at every call.
        adapted = layer._dequantized_weight() + native().Weights(layer.lora_a).matmul(layer.scale * layer.lora_b.T)
        layer._gain = layer.m / mx.linalg.norm(adapted, axis=1)
        mx.eval(layer._gain)
        mix_in(layer, _DoRA)
