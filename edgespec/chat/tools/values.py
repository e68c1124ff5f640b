"""Reads the value of an argument: a literal, or text between tags, whose type the schema gives."""

import ast
import json
import re
from functools import cache
from typing import Any

from edgespec.chat.tools.formats import JSON, PYTHON, Notation
from edgespec.chat.tools.layout import NUMBER, PYTHON_WORDS, WORDS, literal, one_of
from edgespec.chat.tools.schemas import Schema, branches, type_of
from edgespec.errors import InputError
from edgespec.session.schemas.checking import SchemaCheck

_GAP = re.compile(r"\s*")
_NUMBER = re.compile(NUMBER)
_PYTHON_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv\n]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})""")
_ESCAPE = re.compile(rf"(?:\\u[0-9a-fA-F]{{4}})+|\\/|{_PYTHON_ESCAPE.pattern}")
_DECODER = json.JSONDecoder(strict=False)  # models put real line ends in strings
_SAYS_TEXT = ("string", "true")  # as the `$type` of a format


def read_literal(text: str, at: int, notation: Notation) -> tuple[Any, int]:
    """The value that begins at a place in some text, and where it ends. Raises `ValueError` if none does."""
    try:
        value, end = _DECODER.raw_decode(text, at) if notation == JSON else _literal_reader(notation).value(text, at)
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("The value is nested too deeply.") from None
    return value, end


def typed_value(text: str, schema: Schema, declared: str | None = None) -> Any:
    """The value that some text between tags stands for. `declared` is its type, in a format that states one.

    It is the text itself wherever the schema allows that text, unless it spells a list or an object that the schema
    allows too. Text that is no value of any allowed type also stays as it is, for the tool to refuse.
    """
    try:
        value, end = read_literal(text, _skip(text, 0), PYTHON)
    except ValueError:
        return text
    kind, options = type_of(value), branches(schema)
    kinds = (None, "integer", "number") if kind in ("integer", "number") else (None, kind)
    as_value = [option for option in options if option.get("type") in kinds]
    # What spells a literal is no date, address or the like.
    as_text = [option for option in options if option.get("type", "string") == "string" and "format" not in option]
    if text[end:].strip() or kind == "string" or not as_value:
        return text
    if not as_text:
        return value
    if (value_fits := _fits(value, as_value)) != _fits(text, as_text):
        return value if value_fits else text
    if declared:
        return text if declared in _SAYS_TEXT else value
    # With no type to go by, only a value that would be written back the same is not text: 3.1, but not 3.10.
    is_exact = {} in as_text and text in (json.dumps(value), str(value))
    return value if kind in ("array", "object") or is_exact else text


def _fits(value: object, options: list[Schema]) -> bool:
    try:
        return SchemaCheck({"anyOf": options}).mismatch(json.dumps(value)) is None
    except InputError:  # a schema that cannot be checked decides nothing
        return True


def string_end(quote: str) -> str:
    """A quote ends a string only before punctuation, since some templates leave quotes in text as they are."""
    return rf"{literal(quote)}\s*[,:)\]}}]"


class _LiteralReader:
    def __init__(self, notation: Notation) -> None:
        self._notation = notation
        self._words = WORDS | (PYTHON_WORDS if notation.python_words else {})
        self._word, self._quote = re.compile(one_of(self._words)), re.compile(one_of(notation.quotes))
        inside = r"(?:\\.|[^\\])*?" if notation.escapes else ".*?"
        self._strings = {
            quote: re.compile(rf"({inside})(?={string_end(quote)}|{literal(quote)}\s*\Z)", re.DOTALL)
            for quote in notation.quotes
        }
        # A bare key may hold a colon, so it runs to the first one that a value follows.
        starts = rf"{self._quote.pattern}|{self._word.pattern}\s*[,}}]|[\[{{\d-]"
        self._bare_key = re.compile(rf"([^,{{}}\n]+?)\s*(?=:\s*(?:{starts}))")

    def value(self, text: str, at: int) -> tuple[Any, int]:
        if text.startswith(("[", "{"), at):
            return self._container(text, at)
        if quote := self._quote.match(text, at):
            return self._string(text, quote.end(), quote[0])
        if word := self._word.match(text, at):
            return self._words[word[0]], word.end()
        if number := _NUMBER.match(text, at):
            return json.loads(number[0]), number.end()
        raise ValueError("No value begins here.")

    def _string(self, text: str, at: int, quote: str) -> tuple[str, int]:
        if not (found := self._strings[quote].match(text, at)):
            raise ValueError("The string does not end.")
        return _ESCAPE.sub(_unescaped, found[1]) if self._notation.escapes else found[1], found.end() + len(quote)

    def _container(self, text: str, at: int) -> tuple[Any, int]:
        is_list = text[at] == "["
        closing, keys, values = "]" if is_list else "}", [], []
        at = _skip(text, at + 1)
        while not text.startswith(closing, at):
            if not is_list:
                key, at = self._key(text, at)
                keys.append(key)
            value, at = self.value(text, at)
            values.append(value)
            at = _skip(text, at)
            if not text.startswith(closing, at):
                at = _past(",", text, at)
        return values if is_list else dict(zip(keys, values, strict=True)), at + 1

    def _key(self, text: str, at: int) -> tuple[str, int]:
        if quote := self._quote.match(text, at):
            key, at = self._string(text, quote.end(), quote[0])
        elif self._notation.bare_keys and (bare := self._bare_key.match(text, at)):
            key, at = bare[1], bare.end()
        else:
            raise ValueError("No key begins here.")
        return key, _past(":", text, _skip(text, at))


_literal_reader = cache(_LiteralReader)


def _unescaped(escape: re.Match[str]) -> str:
    """JSON's escapes join the two halves of a character, and Python has some that JSON lacks."""
    read = ast.literal_eval if _PYTHON_ESCAPE.fullmatch(escape[0]) else json.loads
    return str(read(f'"{escape[0]}"'))


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _past(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise ValueError(f"{mark} is missing.")
    return _skip(text, at + 1)
