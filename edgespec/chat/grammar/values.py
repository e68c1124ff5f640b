"""The rules that hold a literal to its schema, with the keys of every object in any order."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import regex

from edgespec.chat.grammar.lark import ANY, GAP, Rules, lexeme
from edgespec.chat.tools.formats import JSON, Notation, python_escaped
from edgespec.chat.tools.layout import BARE_KEY, NUMBER, PYTHON_WORDS, WORDS, literal, one_of
from edgespec.chat.tools.schemas import TYPES, Members, Schema, branches
from edgespec.chat.tools.values import string_end
from edgespec.session.grammars import enforceable_schema, grammar_problem, json_rule

COMMA = lexeme(f"{GAP},{GAP}")
_TRACKED_KEYS = 64  # the bits of a rule's parameter. Later keys may come twice, and cannot be required
_ALWAYS = "ge(_, 0)"  # not `true`, since llguidance refuses a rule that never looks at its parameter
_LONGEST_COUNTED = 1024  # characters of unquoted text; past this, counting them costs more than it is worth
_LONGEST_QUOTED = 128  # the same, where the lexer must also look out for the closing quote
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LIMITS = ("minLength", "maxLength", "pattern")
_PLAIN_FORMATS = ("date", "uuid", "ipv4", "ipv6")  # tools take more under the other formats than their standards do
_GROUP_OR_ESCAPE = regex.compile(r"\\.|\[(?:\\.|[^\]])*\]|\((?:(?R)|[^()])*+\)")
_JSON_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'  # with real line ends, which the reader takes too
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_MANTISSA = r"[1-9](?:\.[0-9]+)?[eE]"


class KeySet:
    """Which keys of an object have come, as the bits of a rule's parameter."""

    def __init__(self, members: Members) -> None:
        self._keys = list(members.named)[:_TRACKED_KEYS]
        self._is_open = members.others is not None or len(members.named) > _TRACKED_KEYS
        required = min(len(members.required), _TRACKED_KEYS)
        self.is_complete = f"is_ones([0:{required}])" if required else _ALWAYS

    @property
    def has_room(self) -> str:
        """The condition that another key may come."""
        if self._is_open:
            return _ALWAYS
        return f"not(is_ones([0:{len(self._keys)}]))" if self._keys else f"not({_ALWAYS})"

    def after(self, key: str, rule: str) -> str:
        """The end of an option that has read this key, and goes on with a rule."""
        if key not in self._keys:
            return f"{rule}::_"
        bit = self._keys.index(key)
        return f"{rule}::set_bit({bit}) %if bit_clear({bit})"


class ValueGrammar:
    def __init__(self, rules: Rules, notation: Notation) -> None:
        self._rules, self._notation = rules, notation
        self._known: dict[str, str] = {}

    def value(self, schema: Schema) -> str:
        """The rule for a value of a resolved schema."""
        options = branches(schema)
        if {} in options:
            options = [{"type": kind} for kind in TYPES]
        key = json.dumps(options)
        if key not in self._known:
            name = self._known[key] = self._rules.new_name()
            self._rules.define(name, *dict.fromkeys(map(self._branch, options)))
        return self._known[key]

    def members(self, members: Members, named: Callable[[str], str], other: str, closing: str) -> str:
        """The rule for keys and their values, up to and with `closing`. A key's lexeme has what leads to its value."""
        rules, keys = self._rules, KeySet(members)
        unnamed = "" if members.others is None else f"{other} {self.value(members.others)}"
        if not members.named:  # which needs no parameter, and so may be of any length
            return rules.rule(f"({unnamed} ({COMMA} {unnamed})*)? {closing}" if unnamed else closing)
        pair, after_pair = rules.new_name(), rules.new_name()
        pairs = [
            f"{named(key)} {self.value(part)} {keys.after(key, after_pair)}" for key, part in members.named.items()
        ]
        rules.define(f"{pair}::_", *pairs, *([f"{unnamed} {after_pair}::_"] if unnamed else []))
        rules.define(f"{after_pair}::_", f"{COMMA} {pair}::_ %if {keys.has_room}", f"{closing} %if {keys.is_complete}")
        return rules.rule(f"{pair}::0x0", *([] if members.required else [closing]))

    def _branch(self, schema: Schema) -> str:
        kind = schema["type"]
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if "enum" in schema:
            return lexeme("|".join(map(self._spellings, schema["enum"])))
        if kind == "string":
            return self._string(schema)
        if kind in ("integer", "number"):
            return self._number(schema)
        return lexeme("|".join(map(self._spellings, [True, False] if kind == "boolean" else [None])))

    def _object(self, schema: Schema) -> str:
        members, colon = Members([schema]), f"{GAP}:{GAP}"

        def spellings(key: str) -> str:
            return f"{self._spellings(key)}|{literal(key)}" if self._notation.bare_keys else self._spellings(key)

        any_key = [self._quoted(quote) for quote in self._notation.quotes]
        if self._notation.bare_keys:  # of which some hold colons, as `xml:lang` does
            # The lexer cannot go back, so no part after a colon may begin as the key's value could.
            kinds = {option.get("type") for option in branches(members.others or {})}
            words = "tfnTFN" if kinds & {None, "boolean", "null"} else ""
            any_key.append(lexeme(rf"{BARE_KEY}(?::[^\s\d\-\[{words},=:(){{}}<>][^\n,=:(){{}}<>]*)*"))
        taken = "|".join(f"(?:{spellings(key)})" for key in members.named)
        other = f"({' | '.join(any_key)}) {lexeme(colon)}"
        other = self._rules.terminal(f"({other}) & ~{lexeme(f'(?:{taken}){colon}')}" if taken else other)
        pairs = self.members(members, lambda key: lexeme(f"(?:{spellings(key)}){colon}"), other, lexeme(GAP + r"\}"))
        opening = lexeme(r"\{" + GAP)
        return f"{opening} {pairs}"

    def _array(self, schema: Schema) -> str:
        items = schema.get("items", {})
        item = self.value({"anyOf": [*schema["prefixItems"], items]} if "prefixItems" in schema else items)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        opening, closing = lexeme(r"\[" + GAP), lexeme(GAP + r"\]")
        if most == 0:
            return f"{opening} {closing}"
        upper = most - 1 if most is not None and max(least, 1) <= most <= _LONGEST_COUNTED else ""
        lower = min(max(least - 1, 0), _LONGEST_COUNTED)
        items = item if upper == 0 else f"{item} ({COMMA} {item}){{{lower},{upper}}}"
        return f"{opening} ({items}){'' if least > 0 else '?'} {closing}"

    def _string(self, schema: Schema) -> str:
        options, keywords = [], (*_LIMITS, "format") if schema.get("format") in _PLAIN_FORMATS else _LIMITS
        for quote in self._notation.quotes:
            if not self._notation.escapes and (limited := limited_text(schema, _LONGEST_QUOTED)):
                free = self._quoted(quote)
                marks = lexeme(literal(quote)), lexeme(rf"{literal(quote)}\s*")
                options.append(self._rules.terminal(f"({marks[0]} ({limited}) {marks[1]}) & {free}"))
            elif quote == '"' and (limited := _json_scalar(schema, keywords)):
                options.append(self._rules.rule(limited))
            else:
                options.append(self._quoted(quote))
        return self._rules.rule(*options)

    def _quoted(self, quote: str) -> str:
        """A terminal for any string, which ends where the reader takes it to."""
        if self._notation == JSON:
            return lexeme(_JSON_STRING)
        inside = r"(?s:\\.|[^\\])*" if self._notation.escapes else ANY
        mark = literal(quote)
        string, overrun = f"{mark}{inside}{mark}{GAP}", f"{mark}{inside}{string_end(quote)}{ANY}"
        return self._rules.terminal(f"{lexeme(string)} & ~{lexeme(overrun)}")

    def _number(self, schema: Schema) -> str:
        bounded = _json_scalar(schema, _BOUNDS)
        if not bounded:
            return lexeme(NUMBER if schema["type"] == "number" else _INTEGER)
        options = [self._rules.rule(bounded)]
        # llguidance writes a bounded number with no exponent, and would turn 1e-05 into 1. So one with an
        # exponent is held only to its sign and to being small or large.
        low = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf))
        high = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf))
        if high > 2**53:  # past which it drops digits
            options.append(lexeme("[1-9][0-9]{15,}"))
        if schema["type"] == "number" and "multipleOf" not in schema:
            for sign, least, most in (("", low, high), ("-", -high, -low)):
                options += [lexeme(f"{sign}{_MANTISSA}-[0-9]+")] if least < 1 and most > 0 else []
                options += [lexeme(rf"{sign}{_MANTISSA}\+?[0-9]+")] if most >= 1000 else []
        return self._rules.rule(*options)

    def _spellings(self, value: Any) -> str:
        """The pattern for one value that is neither a list nor an object."""
        notation = self._notation
        if not isinstance(value, str):
            words = WORDS | (PYTHON_WORDS if notation.python_words else {})
            whole = [str(int(value))] if isinstance(value, float) and value.is_integer() else []
            return one_of([word for word, each in words.items() if each is value] or [json.dumps(value), *whole])
        if not notation.escapes:
            return one_of(quote + value + quote for quote in notation.quotes)
        spellings = {json.dumps(value), json.dumps(value, ensure_ascii=False)}
        if "'" in notation.quotes:
            spellings |= {repr(value), *(quote + python_escaped(value) + quote for quote in notation.quotes)}
        return one_of(sorted(spellings))


def limited_text(schema: Schema, longest: int = _LONGEST_COUNTED) -> str | None:
    """The body of a terminal for the unquoted text that a string's schema allows, or None for any text."""
    if "enum" in schema:
        return lexeme(one_of(schema["enum"]))
    limits = []
    least, most = schema.get("minLength", 0), schema.get("maxLength", math.inf)
    if 0 <= least <= min(most, longest) and (least or most <= longest):
        limits.append(lexeme(f"(?s:.{{{least},{most if most <= longest else ''}}})"))
    pattern = schema.get("pattern", "")
    is_anchored = pattern.startswith("^") and _GROUP_OR_ESCAPE.sub("", pattern).endswith("$")
    if is_anchored and "|" not in _GROUP_OR_ESCAPE.sub("", pattern):
        whole = lexeme(pattern[1:-1].replace(r"\/", "/"))
        limits += [whole] if _compiles(whole) else []
    return " & ".join(limits) or None


@lru_cache(maxsize=1024)
def _compiles(terminal: str) -> bool:
    return not grammar_problem(f"start: {terminal}")


def _json_scalar(schema: Schema, keywords: tuple[str, ...]) -> str | None:
    """llguidance's own rule for a string or a number, if the schema limits it in a way that llguidance can enforce."""
    limits = {keyword: schema[keyword] for keyword in keywords if keyword in schema}
    return _json_scalar_rule(json.dumps({"type": schema["type"], **limits})) if limits else None


@lru_cache(maxsize=1024)
def _json_scalar_rule(text: str) -> str | None:
    schema = enforceable_schema(json.loads(text))
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return json_rule(schema | {"x-guidance": options}) if "type" in schema and len(schema) > 1 else None
