"""What the decoding loop asks of a way to run a model, and of the cache that goes with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import mlx.core as mx
import numpy as np

from edgespec import limits
from edgespec.errors import EdgespecError

Arrays = Mapping[str, mx.array]

# Tap i reads the residual stream after i layers, so 0 is the embedding. FINAL reads the output of the last norm.
FINAL = -1
ROUND_ROWS = limits.DRAFT_TOKENS + 1  # the most in a pass that can be kept in part
UNDOABLE_ROWS = ROUND_ROWS + 1  # kept beyond a window, so that the pass before the latest can be undone too
LIVE_STATES = 3  # of a state that each pass replaces: the newest, and those of the two brief marks that still serve
MOST_MARKS = 48  # that a sequence keeps
TIDY_EVERY = 256  # rounds between returning MLX's spare buffers, which otherwise grow with the context


def prompt_step(*, pinned: bool = False) -> int:
    """How many tokens of a prompt to read in one pass. A cancel waits for at most that many."""
    if mx.default_device() != mx.gpu:
        return 128
    return 256 if pinned else 1024  # a shared prefix is read again from the last pinned end


@dataclass(frozen=True)
class Mark:
    """A place to which a cache can return. It holds only what later rows would overwrite."""

    length: int
    arrays: Arrays = field(default_factory=dict)  # those that this process holds

    def export(self) -> Arrays:
        """All its arrays, from which a `Mark` can be made again."""
        return self.arrays


class Cache(Protocol):
    """What a model has computed from the first `length` tokens of one sequence."""

    @property
    def length(self) -> int: ...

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
    continues: bool = False  # more of its prompt follows, so nobody waits for these rows
    hidden: mx.array | None = None  # [n, hidden]: the residual stream, for a stage after the first


@dataclass(frozen=True)
class LateRows:
    """Rows that other ranks are still working on. They can be sliced, and only reading them waits."""

    fetch: Callable[[], mx.array]
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def nbytes(self) -> int:
        return len(self.rows) * len(self.columns) * mx.float32.size

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "LateRows":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return replace(self, rows=self.rows[rows], columns=self.columns[columns])

    def read(self) -> mx.array:
        return self.fetch()[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


FeatureRows = mx.array | LateRows


@dataclass(frozen=True)
class Output:
    """The lazy results of a pass, with the rows of all its sequences in order."""

    logits: mx.array | None  # [scored rows, width]; None if no row is scored
    features: FeatureRows | None  # [rows, taps × hidden]; None without taps
    hidden: mx.array | None = None  # [rows, hidden]: the residual stream that a stage hands on


class Runner(Protocol):
    """A way to run one loaded model."""

    @property
    def pads(self) -> bool:
        """Whether the decoding sequences of a pass all cost as much as the one with the most rows."""

    def new_cache(self) -> Cache: ...

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = ()) -> Output:
        """Append each sequence's rows to its cache. In one process, nothing is evaluated or read by the host."""


# A model that is split over several ranks


class Segment(NamedTuple):
    """The arrays of an export whose names begin with `name`, up to any dot."""

    name: str
    is_full: bool  # they are full attention's rows
    kind: str = ""  # in a whole model's export, the stages' segments of one kind are joined along the first axis
    size: int = 0  # along that axis


class StageCache(Cache, Protocol):
    @property
    def keeps_rows(self) -> bool:
        """Whether `restore` can keep some rows of a round."""

    @property
    def segments(self) -> list[Segment]: ...

    def segment_rows(
        self, names: Sequence[str], arrays: Mapping[str, Any], held: range, wanted: range
    ) -> dict[str, Any]:
        """As `full_rows`, for the segments of these names."""


class StageRunner(Runner, Protocol):
    """A runner of one process's own layers, which may be all of them."""

    def new_cache(self) -> StageCache: ...

    def run(self, batch: Sequence[Rows], taps: Sequence[int] = (), *, hands_on: bool = False) -> Output:
        """With `hands_on`, the output has the residual stream after its last layer, unrounded."""

    def head(self, hidden: mx.array) -> mx.array:
        """The logits of rows of the residual stream, as the model's last layer left it."""

    def final_norm(self, hidden: mx.array) -> mx.array:
        """The tap `FINAL` of such rows."""


class Split(Protocol):
    """Rank 0's hold on the other ranks."""

    layers: list[range]  # of each rank
    cache_bytes: int  # the most that rank 0's caches may take, so that every other rank's fit too

    @property
    def failure(self) -> EdgespecError | None: ...

    def make_room_to_load(self, rows: int) -> bool:
        """Whether rank 0 can read a stored cache of so many rows, which has the other ranks' parts too."""

    def close(self) -> None: ...
