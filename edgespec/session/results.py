"""What decoding gives back: chunks while it runs, and a reply with its figures at the end."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

from edgespec.errors import ParseError, UsageError
from edgespec.session.output.tool_calls import ToolCall
from edgespec.session.schemas.parsing import parse

FinishReason = Literal["eos", "stop", "length", "cancelled", "tool_calls"]
TARGET = "target"  # the source of a token that no drafter proposed
_READING_STAGES = {
    "index": "Searching by words",
    "embed": "Searching by meaning",
    "read": "Reading all of it in parts",
    "condense": "Condensing the notes",
}

_WHY_NO_OBJECT = {
    "tool_calls": "The reply calls a tool, so it has no answer to parse. Send the result, and parse the next reply.",
    "length": "The reply was cut short at its limit of tokens. Continue it, or raise max_tokens or the context.",
    "stop": "The reply was cut short by stop or stop_tokens. Leave those out, since a schema ends a reply itself.",
    "cancelled": "The reply was cancelled, or is still being written. Continue it to its end.",
}


@dataclass(frozen=True, kw_only=True)
class DrafterStats:
    """One drafter's share of a reply. Item j of the two tuples counts draft position j."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_by_position: tuple[int, ...] = ()
    accepted_by_position: tuple[int, ...] = ()
    draft_seconds: float = 0.0
    target_seconds: float = 0.0
    sample_seconds: float = 0.0
    rollback_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The figures of one reply. `drafters` also has an entry called "target", for the rounds with no draft."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    thinking_tokens: int = 0  # of those; counted when the reply ends
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    prefill_tps: float = 0.0
    decode_tps: float = 0.0
    backend: str = ""
    first_token_seconds: float = 0.0
    plain_tps: float = 0.0  # the rate that the same tokens would have had with no draft; 0 until a round is timed
    drafters: Mapping[str, DrafterStats] = field(default_factory=dict)
    exact: bool = False  # the logits are the same for any number of rows, so a drafter or a batch changes no token
    pacing: str = ""  # one line on whether drafting is going on, and why

    @property
    def acceptance(self) -> float:
        """The share of draft tokens that were accepted."""
        return self.accepted / self.drafted if self.drafted else 0.0

    def followed_by(self, more: "Stats") -> "Stats":
        """The figures of a whole reply, given those of its continuation, whose prompt holds this part."""
        prompt_tokens = max(0, more.prompt_tokens - self.generated_tokens)
        shares = {
            name: (self.drafters.get(name), more.drafters.get(name)) for name in {**self.drafters, **more.drafters}
        }
        counts = ("generated_tokens", "thinking_tokens", "rounds", "drafted", "accepted")
        return replace(
            more,
            prompt_tokens=prompt_tokens,
            cached_tokens=min(more.cached_tokens, prompt_tokens),
            decode_tps=_overall_rate([(part.generated_tokens, part.decode_tps) for part in (self, more)]),
            plain_tps=_overall_rate([(part.generated_tokens, part.plain_tps) for part in (self, more)]),
            drafters={name: _sum(a or DrafterStats(), b or DrafterStats()) for name, (a, b) in shares.items()},
            **{name: getattr(self, name) + getattr(more, name) for name in counts},
        )


def _overall_rate(parts: list[tuple[int, float]]) -> float:
    """Of (tokens, rate) pairs. A rate of 0 was not measured."""
    seconds = sum(tokens / rate for tokens, rate in parts if rate)
    return sum(tokens for tokens, rate in parts if rate) / seconds if seconds else 0.0


def _sum(first: DrafterStats, second: DrafterStats) -> DrafterStats:
    def added(a: Any, b: Any) -> Any:
        return tuple(map(sum, zip_longest(a, b, fillvalue=0))) if isinstance(a, tuple) else a + b

    return DrafterStats(**{name: added(value, getattr(second, name)) for name, value in vars(first).items()})


@dataclass(frozen=True, kw_only=True)
class Logprobs:
    """The log-probability of a chosen token, and the best (token, log-probability) pairs of its row."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A finished reply. `tokens` ends with the token that ended it; `text` leaves out end token and stop string."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    seed: int
    stats: Stats
    thinking: str = ""
    logprobs: tuple[Logprobs, ...] = ()
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended it
    id: str | int | None = None  # its request's
    schema: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)  # that the answer was held to
    earlier_text: str = field(default="", repr=False, compare=False)  # what `text` carries on, if it was continued

    @cached_property
    def parsed(self) -> Any:
        """The whole answer as an instance of the pydantic model that was its `schema`, or else as a JSON value.

        Raises `ParseError` if the reply was cut short, called a tool or fails one of the model's validators.
        """
        if self.schema is None:
            raise UsageError("This reply had no schema, so there is nothing to parse. Ask with schema=.")
        if self.finish_reason in _WHY_NO_OBJECT:  # even if it is valid JSON, as the start of a number is
            raise ParseError(_WHY_NO_OBJECT[self.finish_reason])
        return parse(self.earlier_text + self.text, self.schema)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. The fields from `thinking` on are there only when they hold something."""
        whole = asdict(replace(self, schema=None))
        del whole["schema"], whole["earlier_text"]
        for row in whole["logprobs"]:
            if not math.isfinite(row["logprob"]):  # which JSON cannot spell
                row["logprob"] = None
        optional = ("thinking", "logprobs", "tool_calls", "stop_string", "id")
        return {name: it for name, it in whole.items() if name not in optional or it not in (None, "", (), [])}


@dataclass(frozen=True)
class Reading:
    """How far a chat has got with files that are too long for the context. As text, it is a line for people."""

    stage: Literal["index", "embed", "read", "condense"]
    done: int
    total: int

    def __str__(self) -> str:
        return f"{_READING_STAGES[self.stage]}… {100 * self.done // max(self.total, 1)}%"


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One step of a stream: a token, or progress through the prompt, or the end.

    `text`, `thinking` and `tool_calls` are what became certain with this step, so any may be empty.
    """

    text: str = ""
    thinking: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each is whole
    token: int | None = None
    source: str = TARGET  # the drafter that proposed the token
    logprobs: Logprobs | None = None
    seconds: float = 0.0  # since the request, taken when the token's round ended
    stats: Stats = field(default_factory=Stats)  # the reply's figures up to the end of that round
    prompt_read: int = 0  # how many of stats.prompt_tokens are in the cache
    reading: Reading | None = None  # on a chat's chunks before its prompt is ready
    reply: Reply | None = None  # on the last chunk
    awaits: Future[Any] | None = None  # the stream's next step blocks until this is done, or the reply is cancelled


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A reply beside the same request decoded with no drafter."""

    drafted: Reply
    plain: Reply
    first_difference: int | None = None  # the index of the first token that differs
    logit_gap: float | None = None  # there, how far the two logits must move for the other token to be drawn

    @property
    def identical(self) -> bool:
        """Whether both runs gave the same tokens."""
        return self.first_difference is None

    @property
    def speedup(self) -> float:
        """The drafted rate of decoding over the plain one, or 0 if the plain one was not measured."""
        plain = self.plain.stats.decode_tps
        return self.drafted.stats.decode_tps / plain if plain else 0.0


@dataclass(frozen=True, kw_only=True)
class Activity:
    """The submitted requests of a session and the memory of its process, at one moment."""

    running: int
    waiting: int
    prefix_cache_bytes: int
    paused: int = 0
    used_bytes: int = 0
    budget_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Beam:
    """One result of a beam search. `score` is the mean log-probability of its tokens."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    score: float
