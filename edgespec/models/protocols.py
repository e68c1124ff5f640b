"""What the decoding loop asks of a way to run a model, and of the cache that goes with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import mlx.core as mx
import numpy as np

from edgespec import limits

Arrays = Mapping[str, mx.array]

# Tap i reads the residual stream after i layers, so 0 is the embedding. FINAL reads the output of the last norm.
FINAL = -1
ROUND_ROWS = limits.DRAFT_TOKENS + 1  # the most in a pass that can be kept in part
UNDOABLE_ROWS = ROUND_ROWS + 1  # kept beyond a window, so that the pass before the latest can be undone too
LIVE_STATES = 3  # of a state that each pass replaces: the newest, and those of the two brief marks that still serve


def prompt_step(*, pinned: bool = False) -> int:
    """How many tokens of a prompt to read in one pass. A cancel waits for at most that many."""
    if mx.default_device() != mx.gpu:
        return 128
    return 256 if pinned else 1024  # a shared prefix is read again from the last pinned end


@dataclass(frozen=True)
class Mark:
    """A place to which a cache can return. It holds only what later rows would overwrite."""

    length: int
    arrays: Arrays = field(default_factory=dict)


class Cache(Protocol):
    """What a model has computed from the first `length` tokens of one sequence."""

    length: int

    @property
    def trimmable(self) -> bool:
        """Whether a bare `Mark(length)` is enough to return to any earlier length."""

    @property
    def mark_bytes(self) -> int:
        """The most that a full mark keeps alive."""

    def bytes_for(self, rows: int) -> int:
        """The most that the cache and its brief marks will gain on the way to `rows` rows in all. It runs no MLX.

        A pass is a prompt's chunk or a round. Each makes a new recurrent state, so those always have a price.
        """

    def mark(self, *, brief: bool = False) -> Mark:
        """A brief mark is cheaper, but serves only for this round and the next."""

    def restore(self, mark: Mark, rows: int = 0) -> None:
        """Return to the mark plus `rows` rows of the latest pass, which began there.

        A cache that cannot keep those rows returns to the mark itself, and the caller reads them again.
        """

    def fork(self) -> Self:
        """A copy that shares nothing writable."""

    def attended(self, layer: int) -> tuple[mx.array, mx.array]:
        """The keys and values that the last row saw in an attention layer, each [1, heads, rows, width]."""

    def arrays(self) -> list[mx.array]:
        """Everything that the cache holds, for evaluating and measuring it."""

    def export(self) -> Arrays:
        """The content, without spare capacity."""

    def full_rows(self, arrays: Mapping[str, Any], held: range, wanted: range) -> dict[str, Any]:
        """From an export, or from what this gave for the rows `held`: the `wanted` rows of the full-attention layers.

        It only slices, so any thread may call it with numpy's arrays. Parts of one name join along the last axis but
        one, and a full mark holds the rest of an export.
        """

    def load(self, arrays: Arrays, length: int) -> None:
        """Fill a new cache from `export`. Raises ValueError or KeyError if the arrays do not fit."""


@dataclass(frozen=True)
class Rows:
    """One sequence's part of a pass. Logits are wanted for the last `scored` of its tokens."""

    tokens: mx.array  # [n] int32, which may be unevaluated
    cache: Cache
    scored: int
    embeddings: mx.array | None = None  # [n, hidden], in place of the tokens' own
    positions: np.ndarray | None = None  # [3, n], unless each row's position is its index in the sequence
    prefill: bool = False  # a chunk of a prompt, which need not round as decoding rows do


@dataclass(frozen=True)
class Output:
    """The lazy results of a pass, with the rows of all its sequences in order."""

    logits: mx.array | None  # [scored rows, width]; None if no row is scored
    features: mx.array | None  # [rows, taps × hidden]; None without taps


class Runner(Protocol):
    """A way to run one loaded model."""

    @property
    def pads(self) -> bool:
        """Whether the decoding sequences of a pass all cost as much as the one with the most rows."""

    def new_cache(self) -> Cache: ...

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = ()) -> Output:
        """Append each sequence's rows to its cache. Nothing is evaluated or read by the host."""
