"""What the kernels take and give, and how it is packed for the device."""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from edgespec import limits
from edgespec.errors import InputError, UsageError
from edgespec.mlx_kernels.noise import noise_key

NOT_FINITE = -1  # in place of a token: its row holds NaN or +inf
NO_TOKEN = -2  # in place of a token: its row holds only -inf

# The kernels know a strategy by its index here, to which ACCEPT_ALL may be added.
STRATEGIES = ("greedy", "target_match", "topp")
GREEDY, TOPP, ACCEPT_ALL = 0, 2, 4

_ROW = struct.Struct("<3f3IQ")
_UNREAD_INTS, _UNREAD_FLOATS = mx.array([0]), mx.array([0.0])


def _require(holds: bool, name: str, expected: str, value: object) -> None:
    if not holds:
        raise InputError(f"{name} must be {expected}, not {value!r}.")


def vector(name: str, values: mx.array, size: int, dtype: mx.Dtype) -> mx.array:
    _require(values.shape == (size,), name, f"of shape ({size},)", values.shape)
    return values.astype(dtype)


@dataclass(frozen=True)
class RowSettings:
    """How one row of logits becomes a token. `position` is the index that the token will have in its sequence."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    position: int = 0

    def __post_init__(self) -> None:
        _require(0 <= self.temperature < math.inf, "temperature", "a finite number of at least 0", self.temperature)
        _require(self.top_k >= 0, "top_k", "at least 0", self.top_k)
        _require(0 <= self.top_p <= 1, "top_p", "from 0 to 1", self.top_p)
        _require(0 <= self.min_p <= 1, "min_p", "from 0 to 1", self.min_p)
        _require(0 <= self.seed < 2**64, "seed", "from 0 to 2**64 - 1", self.seed)
        _require(self.position >= 0, "position", "at least 0", self.position)

    @property
    def greedy(self) -> bool:
        """Whether the filters leave only the best token, so that nothing need be drawn."""
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1


class Samples(NamedTuple):
    """One value for each row. A row that fails has NOT_FINITE or NO_TOKEN in `tokens` and `best`."""

    tokens: mx.array  # int32: the draw
    best: mx.array  # int32: the argmax
    confidence: mx.array  # float32: the draw's probability after filters; for a greedy row, in the plain softmax
    second: mx.array | None = None  # int32, given probes: the second-best token, or NO_TOKEN
    probed: mx.array | None = None  # int32, given probes: 1 if the row's probe is a candidate
    candidates: mx.array | None = None  # bool [rows, columns], on request: what the filters keep


class SampleCall(NamedTuple):
    """The checked arguments of `sample`. Only the first `width` columns count."""

    logits: mx.array
    rows: Sequence[RowSettings]
    width: int
    ids: mx.array | None = None
    top_p: mx.array | None = None
    probes: mx.array | None = None
    confidence: bool = True
    candidates: bool = False

    @property
    def greedy(self) -> bool:
        return all(row.greedy for row in self.rows)

    def table(self) -> mx.array:
        """uint32 [rows, 8]: temperature, top-p and log(min-p) as float bits; top-k, width, options; the noise key."""
        given = (values is not None for values in (self.ids, self.top_p, self.probes))
        options = sum(flag << bit for bit, flag in enumerate([self.confidence, *given, self.candidates]))
        packed = b"".join(self._packed(row, options) for row in self.rows)
        return mx.array(np.frombuffer(packed, np.uint32).reshape(-1, 8))

    def inputs(self) -> list[mx.array]:
        """What a fused kernel takes. The table's options tell it which of the last three to read."""
        return [
            self.logits,
            self.table(),
            _UNREAD_INTS if self.ids is None else self.ids,
            _UNREAD_FLOATS if self.top_p is None else self.top_p,
            _UNREAD_INTS if self.probes is None else self.probes,
        ]

    def samples(self, outputs: Sequence[mx.array]) -> Samples:
        """The outputs of a fused kernel, less those that were not asked for."""
        tokens, best, confidence, second, probed, candidates = outputs
        if self.probes is None:
            return Samples(tokens, best, confidence, candidates=candidates if self.candidates else None)
        return Samples(tokens, best, confidence, second, probed, candidates if self.candidates else None)

    def _packed(self, row: RowSettings, options: int) -> bytes:
        if row.greedy:
            return _ROW.pack(0, 1, -math.inf, 1, self.width, options, 0)
        temperature = min(max(row.temperature, 1e-30), 1e30)  # well inside float32
        log_min_p = math.log(row.min_p) if row.min_p else -math.inf
        top_k = min(row.top_k or self.width, self.width)
        key = noise_key(row.seed, row.position)
        return _ROW.pack(temperature, row.top_p, log_min_p, top_k, self.width, options, key)


@dataclass(frozen=True)
class Claim:
    """One sequence's part in a verification: it has `length` draft tokens, and `length + 1` rows of samples."""

    length: int
    strategy: str = "target_match"
    window: int = 2
    budget: int = limits.SEQUENCE_TOKENS  # how many tokens may still be emitted; 0 for a finished sequence
    end_tokens: Collection[int] = ()
    paused: bool = False  # emits nothing
    prefill: bool = False  # takes no draft this round, and emits only the target's token

    def __post_init__(self) -> None:
        most = limits.DRAFT_TOKENS
        _require(0 <= self.length <= most, "length", f"from 0 to {most}", self.length)
        _require(0 <= self.window <= most, "window", f"from 0 to {most}", self.window)
        _require(self.budget >= 0, "budget", "at least 0", self.budget)
        _require(self.strategy.lower() in STRATEGIES, "strategy", "greedy, target_match or topp", self.strategy)
        object.__setattr__(self, "strategy", self.strategy.lower())


class VerifyCall(NamedTuple):
    """The arguments of `verify` as the kernels take them. No array is empty."""

    drafts: mx.array
    tokens: mx.array
    best: mx.array
    second: mx.array
    probed: mx.array
    # int32 [sequences, 7 + end tokens]: first draft token, first row, length, strategy, window, budget, paused,
    # and the end tokens, padded with -1 to at least one
    claims: mx.array
    longest: int

    @staticmethod
    def pack(
        drafts: mx.array, samples: Samples, claims: Sequence[Claim], accept_all: bool = False, reject_all: bool = False
    ) -> "VerifyCall":
        if not claims:
            raise InputError("verify needs at least one claim.")
        table, drafted = [], 0
        most_ends = max(1, *(len(claim.end_tokens) for claim in claims))
        for index, claim in enumerate(claims):
            if claim.strategy == "topp" and samples.probed is None:
                raise UsageError("The topp strategy needs samples drawn with probes=probes_for(drafts, claims).")
            length = 0 if reject_all or claim.prefill else claim.length
            strategy = STRATEGIES.index(claim.strategy) + ACCEPT_ALL * accept_all
            budget = min(claim.budget, claim.length + 2)  # out of reach either way, but within int32
            ends = [*claim.end_tokens, *[-1] * (most_ends - len(claim.end_tokens))]
            table.append([drafted, drafted + index, length, strategy, claim.window, budget, int(claim.paused), *ends])
            drafted += claim.length

        drafts = vector("drafts", drafts, drafted, mx.int32)
        tokens, best, second, probed = (
            vector("Each of samples", samples.tokens if values is None else values, drafted + len(claims), mx.int32)
            for values in (samples.tokens, samples.best, samples.second, samples.probed)
        )
        longest = max(claim.length for claim in claims)
        return VerifyCall(
            drafts if drafted else _UNREAD_INTS, tokens, best, second, probed, mx.array(table, mx.int32), longest
        )


class Verdict(NamedTuple):
    """What one sequence emits. The first `accepted` tokens are the draft's."""

    tokens: list[int]
    accepted: int
    ended: bool


@dataclass(frozen=True)
class Verdicts:
    """The verdicts of a batch, still on the device."""

    table: mx.array  # int32 [sequences, 3 + longest draft + 1]: count, accepted, ended, and the tokens padded with 0

    @property
    def counts(self) -> mx.array:
        """How many of its row of `tokens` each sequence emits. int32 [sequences]."""
        return self.table[:, 0]

    @property
    def accepted(self) -> mx.array:
        """How many draft tokens each sequence keeps. int32 [sequences]."""
        return self.table[:, 1]

    @property
    def ended(self) -> mx.array:
        """1 where a sequence has come to an end token or used up its budget, else 0. int32 [sequences]."""
        return self.table[:, 2]

    @property
    def tokens(self) -> mx.array:
        """What each sequence emits, padded with 0. int32 [sequences, longest draft + 1]."""
        return self.table[:, 3:]

    def read(self) -> list[Verdict]:
        """Bring all of them to the host, in one read."""
        rows: Any = self.table.tolist()
        return [Verdict(tokens[:count], accepted, bool(ended)) for count, accepted, ended, *tokens in rows]
