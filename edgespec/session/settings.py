"""How one reply is sampled, drafted and ended."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from types import UnionType
from typing import Any, TypedDict

from edgespec import limits
from edgespec.errors import InputError

STRATEGIES = ("greedy", "target_match", "topp")
_LARGEST_ID = 2**31 - 1

# name: (kind, what it must be, the test)
_Rule = tuple[type, str, Callable[[Any], bool]]
_COUNT: _Rule = (int, "a whole number of at least 0", lambda value: value >= 0)
_POSITIVE: _Rule = (int, "a whole number of at least 1", lambda value: value >= 1)
_FRACTION: _Rule = (float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
_FACTOR: _Rule = (float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)
_FINITE: _Rule = (float, "a finite number", math.isfinite)
_TOKEN: _Rule = (int, "a token id", lambda value: 0 <= value <= _LARGEST_ID)
_BIAS: _Rule = (float, "a finite number or -inf", lambda value: value < math.inf)
_DRAFT: _Rule = (int, f"a whole number from 0 to {limits.DRAFT_TOKENS}", lambda n: 0 <= n <= limits.DRAFT_TOKENS)
_RULES: dict[str, _Rule] = {
    "max_tokens": _POSITIVE,
    "min_tokens": _COUNT,
    "temperature": (float, "a finite number of at least 0", lambda value: 0 <= value < math.inf),
    "top_k": _COUNT,
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "seed": (int, "a whole number from 0 to 2**64 - 1", lambda value: 0 <= value < 2**64),
    "repetition_penalty": (float, "a finite number above 0", lambda value: 0 < value < math.inf),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "penalty_window": _POSITIVE,
    "no_repeat_ngram": _COUNT,
    "top_p_decay": _FACTOR,
    "top_p_floor": _FACTOR,
    "top_p_reset": _TOKEN,
    "logprobs": (int, "a whole number from 0 to 100", lambda value: 0 <= value <= 100),
    "verify_window": _DRAFT,
    "draft_tokens": _DRAFT,
    "min_draft_tokens": _DRAFT,
    "min_confidence": _FRACTION,
    "think_budget": _COUNT,
    "image_tiles": _POSITIVE,
}
_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "filtered_logprobs": (bool, "true or false"),
    "think": (bool | None, "true or false"),
    "prediction": (str | None, "text"),
    "regex": (str | None, "text"),
}


class SettingsArguments(TypedDict, total=False):
    """The fields of `Settings` as keyword arguments, so that editors complete and check them."""

    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[Sequence[int]]
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    top_p_decay: float
    top_p_floor: float
    top_p_reset: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    penalty_window: int | None
    no_repeat_ngram: int
    logit_bias: Mapping[int, float]
    logprobs: int | None
    filtered_logprobs: bool
    strategy: str
    verify_window: int
    draft_tokens: int | None
    min_draft_tokens: int
    min_confidence: float
    prediction: str | None
    think: bool | None
    think_budget: int | None
    template_args: Mapping[str, Any] | str
    schema: Mapping[str, Any] | str | None
    regex: str | None
    image_tiles: int | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that can differ from one reply to the next. docs/sampling.md gives the rules."""

    max_tokens: int | None = None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[tuple[int, ...], ...] = ()

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    top_p_decay: float = 1.0
    top_p_floor: float = 1e-6
    top_p_reset: int | None = None

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int | None = None
    no_repeat_ngram: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    logprobs: int | None = None
    filtered_logprobs: bool = False

    strategy: str = "target_match"
    verify_window: int = 2
    draft_tokens: int | None = None
    min_draft_tokens: int = 0
    min_confidence: float = 0.0
    prediction: str | None = None

    think: bool | None = None
    think_budget: int | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    image_tiles: int | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.name in _RULES and not (value is None and setting.default is None):
                self._set(setting.name, _checked(setting.name, value, _RULES[setting.name]))
        self._set("stop", _stop_strings(self.stop))
        self._set("stop_tokens", _stop_tokens(self.stop_tokens))
        self._set("logit_bias", _logit_bias(self.logit_bias))
        for name, (kind, expected) in _TYPES.items():
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} must be {expected}, not {getattr(self, name)!r}.")
        for name in ("prediction", "regex"):
            try:
                (getattr(self, name) or "").encode()
            except UnicodeEncodeError as error:
                raise InputError(f"{name} is not valid Unicode, at character {error.start:,}.") from None
        self._set("template_args", _json_object("template_args", self.template_args))
        if self.schema is not None:
            self._set("schema", _json_object("schema", self.schema, limits.SCHEMA_BYTES))
            if self.regex is not None:
                raise InputError("A reply can follow a schema or a regex, but not both. Leave one of them out.")
        if str(self.strategy).lower() not in STRATEGIES:
            raise InputError(f"strategy must be one of {', '.join(STRATEGIES)}, not {self.strategy!r}.")
        self._set("strategy", self.strategy.lower())

    @property
    def greedy(self) -> bool:
        """Whether every token is the target's best one."""
        if self.temperature == 0 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1:
            return True
        filters = (self.temperature, self.top_k, self.top_p, self.min_p)
        return self.strategy == "greedy" or (all(value is None for value in filters) and self.top_p_decay == 1)

    def replace(self, **changes: Any) -> "Settings":
        """A copy with some settings changed."""
        known = [setting.name for setting in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise InputError(f"There is no setting called {unknown[0]!r}. The settings are {', '.join(known)}.")
        return replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """The settings that differ from the defaults. `Settings(**json.loads(...))` reads them back."""
        return {name: value for name, value in vars(self).items() if value != getattr(_DEFAULTS, name)}

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _checked(name: str, value: Any, rule: _Rule) -> Any:
    kind, expected, holds = rule
    numeric = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not numeric or (isinstance(value, int) and abs(value) > 2**64) or not holds(value):
        raise InputError(f"{name} must be {expected}, not {value!r}.")
    return kind(value)


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return tuple(strings)


def _stop_tokens(runs: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(runs, list | tuple) or not all(isinstance(run, list | tuple) and run for run in runs):
        raise InputError(f"stop_tokens must be a list of lists of token ids, none of them empty, not {runs!r}.")
    return tuple(tuple(_checked("Each of stop_tokens", token, _TOKEN) for token in run) for run in runs)


def _json_object(name: str, value: object, most: int = limits.PROMPT_BYTES) -> dict[str, Any]:
    """A copy of a mapping that JSON can hold, which may also be given as JSON text."""
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value) if isinstance(value, Mapping) else value)
        parsed = json.loads(text) if len(text) <= most else None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be a JSON object: {error}.") from None
    if len(text) > most:
        raise InputError(f"{name} is {len(text):,} bytes of JSON, over the limit of {most >> 20} MiB.")
    if not isinstance(parsed, dict):
        raise InputError(f"{name} must be a JSON object, not {text[:80]}.")
    return parsed


def _logit_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {bias!r}.")
    # JSON can only spell a key as a string.
    entries = [(int(key) if isinstance(key, str) and key.isdecimal() else key, value) for key, value in bias.items()]
    return {_checked("A key of logit_bias", k, _TOKEN): _checked(f"logit_bias[{k}]", v, _BIAS) for k, v in entries}


_DEFAULTS = Settings()
