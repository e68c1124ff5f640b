"""Cutting files into passages, at the strongest break near each one's end."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from edgespec.chat.attachments import Attachment
from edgespec.chat.documents.marks import sections
from edgespec.chat.excerpts import Passage

_BREAKS = ("\n\n", ".\n", "\n", ". ", "。", " ")
_HEADING = re.compile(r"^(?:#{1,6} (.{1,200})|(\w.{0,200})\n[=*~-]{3,})$", re.MULTILINE)
_TABLE = re.compile(r"^(\|.*\n\|[ :|-]+\n)(?:\|.*\n?)*+", re.MULTILINE)


class Piece(NamedTuple):
    passage: Passage
    heading: str  # the last one before it, which is searched with it


def split(file: Attachment, size: int) -> Iterator[Piece]:
    """Passages of about `size` bytes at most, which tracks their tokens in any script. None spans two pages."""
    for section in sections(file.name, file.text):
        text = file.text[section.start : section.end]
        headings, tables = list(_HEADING.finditer(text)), list(_TABLE.finditer(text))
        start, line = 0, 1
        while start < len(text):
            end = _end(text, start, size, _next(headings, start + size // 8, len(text)))
            part = text[start:end]
            if body := part.strip("\n").rstrip():
                first = line + len(part) - len(part.lstrip("\n"))
                place = section.place or _lines(first, first + body.count("\n"))
                if (table := _last(tables, start)) and table.end(1) <= start < table.end():
                    body = table[1] + body if len(table[1]) <= size else body
                heading = _last(headings, start)
                yield Piece(Passage(section.file, place, body), heading[1] or heading[2] if heading else "")
            start, line = end, line + part.count("\n")


def _end(text: str, start: int, size: int, next_heading: int) -> int:
    window = text[start : start + size]
    length = len(window) * size // max(size, len(window.encode(errors="replace")))
    if next_heading <= start + length:
        return next_heading
    for mark in _BREAKS:
        if (found := window.rfind(mark, length // 3, length)) >= 0:
            return start + found + len(mark)
    return start + max(length, 1)


def _last(matches: list[re.Match[str]], position: int) -> re.Match[str] | None:
    count = bisect_right(matches, position, key=re.Match.start)
    return matches[count - 1] if count else None


def _next(matches: list[re.Match[str]], position: int, end: int) -> int:
    count = bisect_right(matches, position, key=re.Match.start)
    return matches[count].start() if count < len(matches) else end


def _lines(first: int, last: int) -> str:
    return f"Line {first}" if first == last else f"Lines {first}–{last}"
