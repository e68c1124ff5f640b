"""What the towers are made of. Hidden states are [patches, width], and heads are [patches, heads, head width].

The layers are classes of our own, so that a back end can replace them without changing any text model's numbers.
"""

import mlx.core as mx
import numpy as np
from mlx import nn

from edgespec.errors import ModelError
from edgespec.mlx_kernels.backend import native


class TowerLayer(nn.Module):
    is_native = False


class TowerNorm(TowerLayer, nn.LayerNorm):
    def __call__(self, x: mx.array) -> mx.array:
        return native().layer_norm(x, self.weight, self.bias, self.eps) if self.is_native else super().__call__(x)


class TowerLinear(TowerLayer, nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return native().dense_product(x, self.weight, self.get("bias")) if self.is_native else super().__call__(x)


class TowerGelu(TowerLayer):
    """GELU, in its approximation by tanh."""

    def __call__(self, x: mx.array) -> mx.array:
        return native().gelu(x) if self.is_native else nn.gelu_approx(x)


class TowerAttention(TowerLayer):
    """Every patch sees every other."""

    def __call__(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
        if self.is_native:
            return native().dense_attention(queries, keys, values, scale).flatten(1)
        heads = [each.swapaxes(0, 1)[None] for each in (queries, keys, values)]
        return mx.fast.scaled_dot_product_attention(*heads, scale=scale)[0].swapaxes(0, 1).flatten(1)


def accelerate_tower(tower: nn.Module) -> None:
    for layer in tower.modules():
        layer.is_native = True


def check_activation(name: str) -> None:
    if name != "gelu_pytorch_tanh":
        raise ModelError(f"Its vision tower has the activation {name}, which edgespec does not support.")


class Rotation:
    """RoPE by angles of [patches, ..., pairs]. A pair has one number in each half of the last axis."""

    def __init__(self, angles: np.ndarray) -> None:
        self._cosines, self._sines = mx.array(np.cos(angles), mx.float32), mx.array(np.sin(angles), mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        first, second = mx.split(x, 2, axis=-1)
        turned = [first * self._cosines - second * self._sines, second * self._cosines + first * self._sines]
        return mx.concatenate(turned, axis=-1).astype(x.dtype)


def axis_angles(coordinates: np.ndarray, head_width: int, base: float) -> np.ndarray:
    """[patches, 2, head_width / 4], from [patches, 2] coordinates: each axis turns half of a head."""
    return coordinates[..., None] * base ** -(np.arange(head_width // 4) / (head_width // 4))


def in_squares(x: mx.array, height: int, width: int, side: int) -> mx.array:
    """Patches in reading order as [height × width, side², ...]: the squares of patches that become one row each."""
    squares = x.reshape(height, side, width, side, -1).swapaxes(1, 2)
    return squares.reshape(height * width, side * side, -1)
