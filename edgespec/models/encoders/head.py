"""From the hidden states of a text to its vector. These steps cost little, and run on the host in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import mlx.core as mx
import numpy as np

Step = Callable[[np.ndarray], np.ndarray]  # of [texts, width]

# Each takes the [rows, width] of one text, and those rows' positions from 1. The order is sentence-transformers'.
POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda rows, positions: rows[0],
    "max": lambda rows, positions: rows.max(axis=0),
    "mean": lambda rows, positions: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, positions: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, positions: np.average(rows, axis=0, weights=positions),
    "lasttoken": lambda rows, positions: rows[-1],
}
# By the name of PyTorch's class.
ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}


@dataclass(frozen=True)
class Dense:
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | None
    activation: Step

    @classmethod
    def stored(cls, tensors: dict[str, mx.array], path: str, activation: Step) -> Self:
        """The linear layer at a path of a checkpoint."""
        weight, bias = tensors[f"{path}.weight"], tensors.get(f"{path}.bias")
        return cls(on_host(weight), None if bias is None else on_host(bias), activation)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        product = np.einsum("ti,oi->to", x, self.weight)  # not BLAS, whose threads would spin beside the kernels'
        return self.activation(product if self.bias is None else product + self.bias)


def on_host(array: mx.array) -> np.ndarray:
    return np.array(array.astype(mx.float32))


def by_text(hidden: mx.array, lengths: list[int]) -> list[np.ndarray]:
    return np.split(on_host(hidden), np.cumsum(lengths[:-1], dtype=int))


def normalized(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def pooled(rows: np.ndarray, modes: tuple[str, ...], skipped: int) -> np.ndarray:
    """One vector for a text, from all its rows but the first `skipped`."""
    first = min(skipped, len(rows) - 1)
    positions = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
    return np.concatenate([POOLINGS[mode](rows[first:], positions) for mode in modes])
