"""How one reply is sampled, drafted and ended."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack, get_args, get_origin

from edgespec import limits
from edgespec.errors import InputError
from edgespec.session.schemas.parsing import TypedSchema

STRATEGIES = ("greedy", "target_match", "topp")

_Check = Callable[[str, Any], Any]  # from a setting's name and value to the value as it is kept, or an InputError


def _number(kind: type, expected: str, holds: Callable[[Any], bool]) -> _Check:
    def check(name: str, value: Any) -> Any:
        numeric = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        if not numeric or (isinstance(value, int) and abs(value) > 2**64) or not holds(value):
            raise InputError(f"{name} must be {expected}, not {value!r}.")
        return kind(value)

    return check


_count = _number(int, "a whole number of at least 0", lambda value: value >= 0)
_positive = _number(int, "a whole number of at least 1", lambda value: value >= 1)
_fraction = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
_factor = _number(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)
_finite = _number(float, "a finite number", math.isfinite)
_token = _number(int, "a token id", lambda value: 0 <= value < 2**31)
_bias = _number(float, "a finite number or -inf", lambda value: value < math.inf)
_draft = _number(int, f"a whole number from 0 to {limits.DRAFT_TOKENS}", lambda n: 0 <= n <= limits.DRAFT_TOKENS)
_logprobs = _number(int, "a whole number from 0 to 100", lambda value: 0 <= value <= 100)
_temperature = _number(float, "a finite number of at least 0", lambda value: 0 <= value < math.inf)
_seed = _number(int, "a whole number from 0 to 2**64 - 1", lambda value: 0 <= value < 2**64)
_divisor = _number(float, "a finite number above 0", lambda value: 0 < value < math.inf)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {value!r}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode, at character {error.start:,}.") from None
    return value


def _strategy(name: str, value: object) -> str:
    if str(value).lower() not in STRATEGIES:
        raise InputError(f"{name} must be one of {', '.join(STRATEGIES)}, not {value!r}.")
    return str(value).lower()


def _stop_strings(name: str, stop: object) -> tuple[str, ...]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise InputError(f"{name} must be a string or a list of strings, none of them empty, not {stop!r}.")
    return tuple(strings)


def _stop_tokens(name: str, runs: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(runs, list | tuple) or not all(isinstance(run, list | tuple) and run for run in runs):
        raise InputError(f"{name} must be a list of lists of token ids, none of them empty, not {runs!r}.")
    return tuple(tuple(_token(f"Each of {name}", token) for token in run) for run in runs)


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


def _schema(name: str, value: object) -> Mapping[str, Any]:
    if isinstance(value, TypedSchema):
        return value
    if isinstance(value, type) or get_origin(value):
        _json_object(name, typed := TypedSchema.of(value), limits.SCHEMA_BYTES)
        return typed
    return _json_object(name, value, limits.SCHEMA_BYTES)


def _logit_bias(name: str, bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"{name} must map token ids to numbers, not {bias!r}.")
    # JSON can only spell a key as a string.
    entries = ((int(key) if isinstance(key, str) and key.isdecimal() else key, value) for key, value in bias.items())
    return {_token(f"A key of {name}", key): _bias(f"{name}[{key}]", value) for key, value in entries}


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
    schema: Mapping[str, Any] | str | type | None
    regex: str | None
    image_tiles: int | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that can differ from one reply to the next. docs/sampling.md gives the rules."""

    max_tokens: Annotated[int | None, _positive] = None
    min_tokens: Annotated[int, _count] = 0
    stop: Annotated[tuple[str, ...], _stop_strings] = ()
    stop_tokens: Annotated[tuple[tuple[int, ...], ...], _stop_tokens] = ()

    temperature: Annotated[float | None, _temperature] = None
    top_k: Annotated[int | None, _count] = None
    top_p: Annotated[float | None, _fraction] = None
    min_p: Annotated[float | None, _fraction] = None
    seed: Annotated[int | None, _seed] = None
    top_p_decay: Annotated[float, _factor] = 1.0
    top_p_floor: Annotated[float, _factor] = 1e-6
    top_p_reset: Annotated[int | None, _token] = None

    repetition_penalty: Annotated[float, _divisor] = 1.0
    presence_penalty: Annotated[float, _finite] = 0.0
    frequency_penalty: Annotated[float, _finite] = 0.0
    penalty_window: Annotated[int | None, _positive] = None
    no_repeat_ngram: Annotated[int, _count] = 0
    logit_bias: Annotated[Mapping[int, float], _logit_bias] = field(default_factory=dict)

    logprobs: Annotated[int | None, _logprobs] = None
    filtered_logprobs: Annotated[bool, _flag] = False

    strategy: Annotated[str, _strategy] = "target_match"
    verify_window: Annotated[int, _draft] = 2
    draft_tokens: Annotated[int | None, _draft] = None
    min_draft_tokens: Annotated[int, _draft] = 0
    min_confidence: Annotated[float, _fraction] = 0.0
    prediction: Annotated[str | None, _text] = None

    think: Annotated[bool | None, _flag] = None
    think_budget: Annotated[int | None, _count] = None
    template_args: Annotated[Mapping[str, Any], _json_object] = field(default_factory=dict)
    schema: Annotated[Mapping[str, Any] | None, _schema] = None
    regex: Annotated[str | None, _text] = None
    image_tiles: Annotated[int | None, _positive] = None

    if TYPE_CHECKING:  # a setting may be given in more forms than it is kept in

        def __init__(self, **settings: Unpack[SettingsArguments]) -> None: ...

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, (_, check) = getattr(self, setting.name), get_args(setting.type)
            if value is not setting.default:
                object.__setattr__(self, setting.name, check(setting.name, value))
        if self.schema is not None and self.regex is not None:
            raise InputError("A reply can follow a schema or a regex, but not both. Leave one of them out.")

    @property
    def greedy(self) -> bool:
        """Whether every token is the target's best one."""
        if self.temperature == 0 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1:
            return True
        filters = (self.temperature, self.top_k, self.top_p, self.min_p)
        return self.strategy == "greedy" or (all(value is None for value in filters) and self.top_p_decay == 1)

    def require_within_limits(self) -> None:
        """Refuse what would slow other requests at every token. A stored chat may hold such settings, and must open."""
        for count, most, what in (
            (len(self.stop), limits.STOPS, "stop has {:,} strings"),
            (sum(map(len, self.stop)), limits.STOP_LENGTH, "stop has {:,} characters"),
            (len(self.stop_tokens), limits.STOPS, "stop_tokens has {:,} lists"),
            (sum(map(len, self.stop_tokens)), limits.STOP_LENGTH, "stop_tokens has {:,} tokens"),
            (self.no_repeat_ngram, limits.NO_REPEAT_NGRAM, "no_repeat_ngram is {:,}"),
        ):
            if count > most:
                raise InputError(f"{what.format(count)}, over the limit of {most:,}.")

    def replace(self, **changes: Unpack[SettingsArguments]) -> "Settings":
        """A copy with some settings changed."""
        known = [setting.name for setting in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise InputError(f"There is no setting called {unknown[0]!r}. The settings are {', '.join(known)}.")
        merged: dict[str, Any] = {**vars(self), **changes}
        return Settings(**merged)

    def to_dict(self) -> dict[str, Any]:
        """The settings that differ from the defaults. `Settings(**json.loads(...))` reads them back."""
        return {name: value for name, value in vars(self).items() if value != getattr(_DEFAULTS, name)}


_DEFAULTS = Settings()
