"""From a schema or a regular expression to a matcher of llguidance. Any thread may call these."""

import json
import re
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from edgespec.errors import InputError, ModelError
from edgespec.notices import notice
from edgespec.session.matching import CompiledGrammar
from edgespec.session.schemas.checking import SchemaCheck
from edgespec.session.schemas.relaxing import relaxed
from edgespec.session.settings import Settings

if TYPE_CHECKING:  # which would import MLX, while the command line checks a schema before it loads anything
    from llguidance import LLTokenizer

    from edgespec.models.model import Model
    from edgespec.models.tokenizer import Tokenizer

# One gap in JSON is a space, or a new line and its indent. A model could otherwise go on with whitespace for ever.
JSON_WHITESPACE = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_KEPT_GRAMMARS = 16
_KEPT_SCHEMAS = 64  # one for each running sequence

_compilers: "weakref.WeakKeyDictionary[Model, dict[bool, Callable[[str], CompiledGrammar]]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


def answer_rule(settings: Settings) -> str | None:
    """What the settings hold an answer to, as the body of a rule in llguidance's Lark."""
    if settings.schema is not None:
        return _plan(json.dumps(settings.schema))[0]
    if settings.regex is None:
        return None
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(settings.regex, '')}/" if settings.regex else '""'


def answer_check(settings: Settings) -> SchemaCheck | None:
    """The check that a finished answer still needs, where `answer_rule` holds only part of the schema."""
    return None if settings.schema is None else _plan(json.dumps(settings.schema))[1]


@lru_cache(_KEPT_SCHEMAS)
def _plan(text: str) -> tuple[str, SchemaCheck | None]:
    schema = json.loads(text)
    given = schema.get("x-guidance")
    options = {"x-guidance": (given if isinstance(given, dict) else {}) | JSON_WHITESPACE}
    problem = _schema_problem(schema | options)
    if not problem:
        return json_rule(schema | options), None
    if "Unsatisfiable schema" in problem or _schema_problem(options):
        raise _refusal(problem)
    try:
        check = SchemaCheck(schema)
    except RecursionError:
        raise InputError("The schema cannot be enforced: it is nested too deeply.") from None
    rule = json_rule(enforceable_schema(schema) | options)
    cause = problem_cause(problem).removeprefix("failed to compile JSON schema: ").rpartition(" error: ")[2]
    notice(f"Part of the schema cannot guide the reply, and is checked at its end ({cause}).")
    return rule, check


def enforceable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The part of any JSON Schema that llguidance can enforce. Every value that fits the schema fits the result."""
    try:
        return relaxed(schema, lambda part: not _schema_problem(part))
    except RecursionError:
        return {}


def _schema_problem(schema: dict[str, Any]) -> str:
    return grammar_problem(f"start: {json_rule(schema)}")


def grammar_problem(grammar: str) -> str:
    """llguidance's words for why it cannot compile a grammar, or nothing if it can."""
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(grammar)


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
    if (grammar := answer_grammar(settings)) and (problem := grammar_problem(grammar)):
        raise _refusal(problem)


def compiled_for(model: "Model", grammar: str, *, marks_as_text: bool = False) -> CompiledGrammar:
    """The grammar, compiled for the model's vocabulary and kept for later requests."""
    with _lock:
        compilers = _compilers.setdefault(model, {})
        if marks_as_text not in compilers:
            try:
                vocabulary = vocabulary_of(model.tokenizer, model.width, marks_as_text=marks_as_text)
            except ValueError as error:
                raise ModelError(f"The tokenizer of {model.name} cannot be used with a grammar: {error}") from error
            compilers[marks_as_text] = lru_cache(_KEPT_GRAMMARS)(partial(_compile, vocabulary))
    return compilers[marks_as_text](grammar)


def vocabulary_of(tokenizer: "Tokenizer", width: int, *, marks_as_text: bool) -> "LLTokenizer":
    """No pattern matches an added token such as `<tool_call>`, unless `marks_as_text`. None matches an end token."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if tokenizer.pipeline is None:
        raise ValueError("it has no tokenizer.json.")
    ends, size = sorted(tokenizer.end_tokens) or None, max(width, tokenizer.size)
    if not marks_as_text:
        return LLTokenizer(tokenizer.pipeline.to_str(), size, ends)
    # llguidance holds the GIL in each call, and for longest while it parses tokenizer.json, so that is avoided.
    if ends and (tokens := tokenizer.byte_level_tokens()):
        plain = _MarksAsText(tokens + [b""] * (size - len(tokens)), ends, lambda text: tokenizer.encode(text.decode()))
    else:
        parsed = LLTokenizer(tokenizer.pipeline.to_str(), size, ends, [])
        tokens = [parsed.decode_bytes([token]) for token in range(parsed.vocab_size)]
        plain = _MarksAsText(tokens, parsed.eos_tokens, partial(parsed.tokenize_bytes, parse_special=True))
    return LLTokenizer(TokenizerWrapper(plain), eos_token=ends, slices=[]).with_slices(LLTokenizer.general_slices())


class _MarksAsText:
    """A vocabulary as llguidance's `TokenizerWrapper` takes one, in which only the end tokens are special."""

    def __init__(self, tokens: list[bytes], ends: list[int], encode: Callable[[bytes], list[int]]) -> None:
        self.tokens, self._encode = tokens, encode
        self.eos_token_id, self.bos_token_id, self.special_token_ids = ends[0], None, ends

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)


def _compile(vocabulary: "LLTokenizer", grammar: str) -> CompiledGrammar:
    compiled = CompiledGrammar(vocabulary, grammar)
    if compiled.first.is_error():
        raise _refusal(compiled.first.get_error())
    return compiled


def _refusal(problem: str) -> InputError:
    return InputError(f"The schema or regex cannot be enforced: {problem_cause(problem)}")


def matcher_failure(problem: str) -> InputError:
    """The error for a reply in which llguidance gave up."""
    if "NoExtension" in problem:
        return InputError("The schema or regex needs text here that none of this model's tokens can write. Loosen it.")
    return InputError(
        f"The schema or regex is too complex to enforce (llguidance: {problem_cause(problem)}). "
        "Simplify it, above all where one repetition is inside another."
    )


def problem_cause(problem: str) -> str:
    """llguidance gives a place in the Lark, the cause, and then the Lark or its state, which the user never saw."""
    cause = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n\s*\d+ \||\n<(?:state|non-verbose/)>", problem)[0])
    return " ".join(cause.split())[:300]
