"""From a schema or a regular expression to a matcher of llguidance. Any thread may call these."""

import json
import re
import threading
import weakref
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from edgespec.errors import InputError, ModelError
from edgespec.session.settings import Settings

if TYPE_CHECKING:  # which would import MLX, while the command line checks a schema before it loads anything
    from llguidance import LLMatcher, LLTokenizer

    from edgespec.models.model import Model

# One gap in JSON is a space, or a new line and its indent. A model could otherwise go on with whitespace for ever.
JSON_WHITESPACE = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_KEPT_GRAMMARS = 16

_compilers: "weakref.WeakKeyDictionary[Model, Any]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def answer_rule(settings: Settings) -> str | None:
    """What the settings hold an answer to, as the body of a rule in llguidance's Lark."""
    if settings.schema is not None:
        given = settings.schema.get("x-guidance")
        options = (given if isinstance(given, dict) else {}) | JSON_WHITESPACE
        return json_rule({**settings.schema, "x-guidance": options})
    if settings.regex is None:
        return None
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(settings.regex, '')}/" if settings.regex else '""'


def json_rule(schema: dict[str, Any]) -> str:
    """To JSON Schema 20.0 is a whole number, but not to llguidance."""
    return f"%json {json.dumps(json.loads(json.dumps(schema), parse_float=whole_if_possible))}"


def whole_if_possible(number: str) -> float:
    value = float(number)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def answer_grammar(settings: Settings) -> str | None:
    return (rule := answer_rule(settings)) and f"start: {rule}"


def check_answer_grammar(settings: Settings) -> None:
    """Refuse a schema or a regular expression that no model could be held to."""
    if grammar := answer_grammar(settings):
        from llguidance import LLMatcher

        if problem := LLMatcher.validate_grammar(grammar):
            raise _refusal(problem)


def matcher_for(model: "Model", grammar: str) -> "LLMatcher":
    """A new matcher, at the start of the grammar."""
    with _lock:
        if model not in _compilers:
            _compilers[model] = lru_cache(_KEPT_GRAMMARS)(partial(_compile, _vocabulary(model)))
        compile_ = _compilers[model]
    return compile_(grammar).deep_copy()


def _vocabulary(model: "Model") -> "LLTokenizer":
    from llguidance.hf import from_tokenizer

    tokenizer = model.tokenizer
    try:
        return from_tokenizer(
            tokenizer.pretrained, max(model.width, tokenizer.size), sorted(tokenizer.end_tokens) or None
        )
    except ValueError as error:
        raise ModelError(f"The tokenizer of {model.name} cannot be used with a schema or a regex: {error}") from error


def _compile(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher

    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise _refusal(matcher.get_error())
    return matcher


def _refusal(problem: str) -> InputError:
    return InputError(f"The schema or regex cannot be enforced: {problem_cause(problem)}")


def problem_cause(problem: str) -> str:
    """llguidance gives a place in the Lark, the cause, and then the Lark itself, which the user never saw."""
    cause = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n\s*\d+ \|", problem)[0])
    return " ".join(cause.split())[:300]
