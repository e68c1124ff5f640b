"""Checks a finished answer against its whole schema, with `jsonschema`, in bounded time and with no network."""

import json
import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from edgespec.errors import InputError, cause_of
from edgespec.session.schemas.patterns import in_python_syntax, unrolled_size
from edgespec.session.schemas.structure import Schema, all_schemas, with_loose_references, with_subschemas

_SECONDS = 1.0  # of the decoding thread, for one check
_LARGEST_PATTERNS = 200_000  # parts in all, which take about 0.2 s and 50 MB to compile
_LONGEST_MESSAGE = 300

_Keyword = Callable[[Any, Any, Any, Schema], Any]  # jsonschema's: validator, the keyword's value, instance, schema


class SchemaCheck:
    """Making one refuses a schema that no answer could be checked against."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._draft = schema, _draft_of(schema)
        if loose := with_loose_references(schema):
            raise InputError(
                f"The schema cannot be enforced: its $ref {_short(repr(loose[0]['$ref']))} is no part of it, "
                "and nothing is fetched. Put that schema under $defs."
            )
        self._patterns = _compiled_patterns(schema)

    def mismatch(self, answer: str) -> InputError | None:
        """The error for an answer that does not match, or that cannot be checked."""
        from jsonschema.exceptions import best_match

        try:
            value, keys = _value_and_keys(answer)
            error = best_match(self._validator(keys).iter_errors(value))
        except json.JSONDecodeError as cause:
            return InputError(f"The reply does not match the schema, since it is not JSON ({cause}).")
        except TimeoutError:
            return InputError("Checking the reply against the schema takes too long. Simplify the schema's patterns.")
        except Exception as cause:  # such as a reference that leads only to itself
            return InputError(f"The reply cannot be checked against the schema ({cause_of(cause)}).")
        return error and InputError(
            f"The reply does not match the schema's {error.validator or 'false'} at {_short(error.json_path)}: "
            f"{_short(error.message)}. The model cannot be held to this rule, so state it in the prompt, or try again."
        )

    def _validator(self, keys: set[str]) -> Any:
        """A validator for a value whose objects have these keys. Its time runs from now."""
        from jsonschema import ValidationError, validators
        from referencing import Registry

        deadline = time.thread_time() + _SECONDS

        def seconds_left() -> float:
            if (left := deadline - time.thread_time()) <= 0:
                raise TimeoutError
            return left

        def matches(pattern: str, text: str) -> bool:
            return bool(self._patterns[pattern].search(text, timeout=seconds_left()))

        def pattern(validator: Any, pattern: str, instance: Any, schema: Schema) -> Iterator[ValidationError]:
            if isinstance(instance, str) and not matches(pattern, instance):
                yield ValidationError(f"{_short(repr(instance))} does not match {pattern}")

        def multiple_of(validator: Any, step: float, instance: Any, schema: Schema) -> Iterator[ValidationError]:
            if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
                yield ValidationError(f"{instance} is not a multiple of {step}")  # in floats, nor is 0.3 of 0.1

        def timed(keyword: _Keyword) -> _Keyword:
            return lambda *arguments: seconds_left() and keyword(*arguments)

        keywords = {**self._draft.VALIDATORS, "pattern": pattern, "multipleOf": multiple_of}
        bounded = validators.extend(self._draft, {name: timed(keyword) for name, keyword in keywords.items()})
        schema = _prepared(self._schema, lambda pattern: [key for key in keys if matches(pattern, key)])
        return bounded(schema, registry=Registry(), format_checker=self._draft.FORMAT_CHECKER)


def _value_and_keys(text: str) -> tuple[Any, set[str]]:
    keys: set[str] = set()

    def noted(members: dict[str, Any]) -> dict[str, Any]:
        keys.update(members)
        return members

    return json.loads(text, object_hook=noted), keys


def _prepared(schema: Schema, keys_matching: Callable[[str], list[str]]) -> Schema:
    """A copy that gives `re`, which no timeout can stop, none of the user's patterns.

    Three keywords read `patternProperties`, so each pattern there becomes a list of the keys that match it. A
    `$schema` would bring back jsonschema's own `pattern`.
    """
    result = with_subschemas(schema, lambda inner: _prepared(inner, keys_matching))
    result.pop("$schema", None)
    if isinstance(result.get("patternProperties"), dict):
        result["patternProperties"] = {
            rf"(?#{number})\A(?:{'|'.join(map(re.escape, keys_matching(pattern))) or '(?!)'})\Z": inner
            for number, (pattern, inner) in enumerate(result["patternProperties"].items())
        }
    return result


def _draft_of(schema: Schema) -> Any:
    """The validator of the draft that a schema names, or else of the latest in which it is well formed."""
    from jsonschema import (
        Draft4Validator,
        Draft201909Validator,
        Draft202012Validator,
        FormatChecker,
        SchemaError,
        validators,
    )

    named: Any = validators.validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)
    errors = []
    for draft in (named, Draft202012Validator, Draft201909Validator, Draft4Validator):
        try:
            draft.check_schema(schema, format_checker=FormatChecker(()))  # the usual one reads patterns as Python's
        except SchemaError as error:
            errors.append(error)
        else:
            return draft
    raise InputError(f"The schema is not valid at {_short(errors[0].json_path)}: {_short(errors[0].message)}.")


def _compiled_patterns(root: Schema) -> dict[str, Any]:
    import regex

    patterns: set[str] = set()
    for schema in all_schemas(root):
        if isinstance(schema.get("pattern"), str):
            patterns.add(schema["pattern"])
        if isinstance(schema.get("patternProperties"), dict):
            patterns.update(schema["patternProperties"])
    if sum(map(unrolled_size, patterns)) > _LARGEST_PATTERNS:
        raise InputError("The schema's patterns repeat too often to be checked. Use minLength for a long string.")
    compiled = {}
    for pattern in patterns:
        try:
            compiled[pattern] = regex.compile(in_python_syntax(pattern), cache_pattern=False)
        except regex.error as error:
            raise InputError(f"The schema's pattern {_short(pattern)} is not valid: {error}.") from None
    return compiled


def _short(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}…{text[-half:]}"
