"""Reads calls as a format describes them.

Text between tags has no escapes, so a value may hold the very tag that ends it, and a model may leave a tag out. Such
text has several readings. Each unlikely step adds to a reading's doubt, and the reading with the least doubt is taken.
"""

import heapq
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import regex

from edgespec.chat.tools.formats import JSON
from edgespec.chat.tools.layout import NAME, Layout, one_of
from edgespec.chat.tools.schemas import Members
from edgespec.chat.tools.values import read_literal, typed_value
from edgespec.session.output.tool_calls import Calls

# What adds to the doubt
_TAG_MISSING = 1  # a value has no closing tag, or holds an opening tag that nothing closes
_END_PASSED = 2  # a value runs on past a tag at which it could have ended
_REQUIRED_MISSING = 2
_TAG_LEFT_OVER = 3  # the end of a call follows, in what would be the reply's text

_MOST_ENDS_PASSED = 8
_MOST_STEPS = 20_000
_UNKNOWN_TOOL = Members([{}])


@dataclass(frozen=True, order=True)
class Reading:
    """The calls so far. Of two readings with the same doubt, the one whose values end sooner comes first."""

    doubt: int
    ends: tuple[int, ...]  # of each step
    calls: Calls = field(compare=False)  # the last is still open, unless the reading is finished
    is_finished: bool = field(default=False, compare=False)

    @property
    def end(self) -> int:
        return self.ends[-1]

    def step(self, end: int, doubt: int, **changes: Any) -> "Reading":
        return replace(self, doubt=self.doubt + doubt, ends=(*self.ends, end), **changes)


class DescribedReader:
    """Reads the calls within one pair of marks, up to the last one's tail."""

    def __init__(self, layout: Layout, tools: Mapping[str, Members]) -> None:
        self._layout, self._tools = layout, tools
        self._is_tagged = layout.format.is_tagged
        name = f"(?P<name>{one_of(tools)}|{NAME}?){layout.name_end}"
        self._first_call = regex.compile(rf"\s*{layout.before_name}{name}")
        self._next_call = regex.compile(rf"\s*{layout.next_call}{name}" if layout.next_call else "(?!)")
        self._keys: dict[str, regex.Pattern[str]] = {}

        # Only the closing mark or the reply's end can stand in for a tail.
        cut_tail = rf"{layout.short_tail}(?=\s*(?:{layout.closing or '(?!)'}|(?P<unclosed>\Z)))"
        tail = layout.tail or f"(?={layout.opening})"
        self._tail = regex.compile(rf"(?:\s*,)?\s*(?:{tail}|{cut_tail})")
        self._opening = regex.compile(layout.opening + layout.before_name)

        ending = "|".join(filter(None, [layout.tail, layout.closing]))
        self._may_end_value = regex.compile(rf"\s*(?:{layout.before_key}|{tail}|{ending}|\Z)")
        self._left_over = regex.compile(rf"{layout.after_value}\s*(?:{ending})")
        self._tags = regex.compile(
            rf"(?P<closes>{layout.after_value})|(?P<opens>{layout.argument_tag}\b)|(?:{layout.tail}\s*)?{layout.closing}"
        )

    def read(self, text: str, at: int) -> Reading | None:
        """The likeliest reading of the calls that begin at a place, which is after any opening mark."""
        if not (first := self._first_call.match(text, at)):
            return None
        waiting = [Reading(0, (first.end(),), [(first["name"], {})])]
        for _ in range(_MOST_STEPS):
            if not waiting:
                break
            reading = heapq.heappop(waiting)
            if reading.is_finished:
                return reading
            for longer in (*self._with_argument(text, reading), *self._with_tail(text, reading)):
                heapq.heappush(waiting, longer)
        return None

    def _with_argument(self, text: str, reading: Reading) -> Iterator[Reading]:
        name, arguments = reading.calls[-1]
        if not (found := self._key_pattern(name).match(text, reading.end)):
            return
        try:
            key = read_literal(f'"{found["key"]}"', 0, JSON)[0] if self._layout.has_json_keys else found["key"]
        except ValueError:
            return
        if self._is_tagged and (key in arguments or (found["ended"] and not self._lacks_required(reading))):
            return
        for value, end, doubt in self._values(text, found, name):
            yield reading.step(end, doubt, calls=[*reading.calls[:-1], (name, arguments | {key: value})])

    def _with_tail(self, text: str, reading: Reading) -> Iterator[Reading]:
        tail, lacks_required = self._tail.match(text, reading.end), self._lacks_required(reading)
        if not tail or (self._is_tagged and lacks_required and tail["unclosed"] is not None):
            return
        doubt = _REQUIRED_MISSING if self._is_tagged and lacks_required else 0
        if following := self._next_call.match(text, tail.end()):
            yield reading.step(following.end(), doubt, calls=[*reading.calls, (following["name"], {})])
            return
        if self._is_tagged and (left_over := self._left_over.search(text, tail.end())):
            doubt += 0 if self._opening.search(text, tail.end(), left_over.start()) else _TAG_LEFT_OVER
        yield reading.step(tail.end(), doubt, is_finished=True)

    def _values(self, text: str, key: regex.Match[str], name: str) -> Iterator[tuple[Any, int, int]]:
        """Each value that may follow a key, with its end and its doubt."""
        if not self._is_tagged:
            with suppress(ValueError):
                yield *read_literal(text, key.end(), self._layout.format.notation), 0
            return
        schema, declared = self._members(name).schema_of(key["key"]), key.groupdict().get("type")
        for text_end, end, doubt in self._text_ends(text, key.end(), name):
            yield typed_value(self._layout.unwrapped(text[key.end() : text_end]), schema, declared), end, doubt

    def _text_ends(self, text: str, start: int, name: str) -> Iterator[tuple[int, int, int]]:
        """Each place at which text between tags may end, where the reading then goes on, and its doubt."""
        open_tags = passed = 0
        for tag in self._tags.finditer(text, start):
            doubt = passed * _END_PASSED + (_TAG_MISSING if open_tags else 0)
            if tag["closes"]:
                if self._may_end_value.match(text, tag.end()):
                    yield tag.start(), tag.end(), doubt
                    passed += not open_tags
                open_tags = max(0, open_tags - 1)
            elif tag["opens"]:
                key = self._key_pattern(name).match(text, tag.start())
                if key and key["key"] in self._members(name).named and text[tag.start() - 1] == "\n":
                    yield tag.start(), tag.start(), doubt + _TAG_MISSING
                open_tags += 1
            elif not passed:
                yield tag.start(), tag.start(), doubt + _TAG_MISSING
            if passed > _MOST_ENDS_PASSED:
                return

    def _key_pattern(self, name: str) -> "regex.Pattern[str]":
        """`ended` is a call's ending that came too soon, after which the grammar asked for a required argument."""
        name = name if name in self._tools else ""
        if name not in self._keys:
            layout = self._layout
            lead = rf"(?P<ended>{layout.tail}\s*{layout.closing})?" if self._is_tagged else ",?"
            named = layout.one_of_keys(self._members(name).named)
            key = rf"{layout.before_key}(?P<key>{named}|{layout.any_key}){layout.after_key}"
            self._keys[name] = regex.compile(rf"\s*{lead}\s*{key}")
        return self._keys[name]

    def _members(self, name: str) -> Members:
        return self._tools.get(name, _UNKNOWN_TOOL)

    def _lacks_required(self, reading: Reading) -> bool:
        name, arguments = reading.calls[-1]
        return any(key not in arguments for key in self._members(name).required)
