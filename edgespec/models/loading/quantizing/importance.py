"""How much an error in each column of a matrix matters: the sum of squares of the inputs that the column meets."""

import mlx.core as mx
import numpy as np

_ROWS = 256  # held in float32 at once
_PRIOR_ROWS = 8  # average rows that each expert is taken to have met besides its own
_LEAST = 1e-3  # of the most in a group, so that no column is given up because one text never used it


def of_columns(x: mx.array, group: int) -> mx.array:
    """[inputs], for a matrix that is given the rows of `x`."""
    rows = x.reshape(-1, x.shape[-1])
    return _within_groups(_squares(rows, np.arange(len(rows))), group)


def of_experts(x: mx.array, chosen: mx.array, experts: int, group: int) -> mx.array:
    """[experts, inputs]. x is [..., 1, inputs], and its leading axes are broadcast against those of `chosen`."""
    rows = x.reshape(-1, x.shape[-1])
    places, owners = np.broadcast_arrays(np.arange(len(rows)).reshape(x.shape[:-2]), np.array(chosen))
    own = np.stack([_squares(rows, places[owners == expert]) for expert in range(experts)])
    return _within_groups(own + _PRIOR_ROWS * own.sum(0) / places.size, group)


def _squares(rows: mx.array, places: np.ndarray) -> np.ndarray:
    """Summed on the host, whose order is always the same."""
    total = np.zeros(rows.shape[-1])
    for first in range(0, len(places), _ROWS):
        values = np.asarray(rows[mx.array(places[first : first + _ROWS])].astype(mx.float32))
        total += np.einsum("ij,ij->j", values, values)
    return total


def _within_groups(squares: np.ndarray, group: int) -> mx.array:
    """Only the ratios inside a group matter. Where its inputs were all zero, or overflowed, they count alike."""
    groups = squares.reshape(-1, group)
    most = groups.max(-1, keepdims=True)
    shares = np.divide(groups, most, out=np.ones_like(groups), where=np.isfinite(most) & (most > 0))
    return mx.array(np.maximum(shares, _LEAST).reshape(squares.shape), mx.float32)
