"""Cutting files into passages, at the strongest break near each one's end."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from edgespec.chat.attachments import Attachment
from edgespec.chat.documents.marks import sections
from edgespec.chat.excerpts import Passage

_BREAKS = ("\n\n", ".\n", "\n", ". ", "。", " ")
_PROSE_BREAKS = ("\n\n", ".\n", ". ", "。", "\n", " ")  # a PDF or a plain text ends its lines in mid-sentence
_WRAPPED_LINE = re.compile(r"\n *[a-z]")
_HEADING = re.compile(r"^(?:#{1,6} (.{1,200})|(\w.{0,200})\n[=*~-]{3,})$", re.MULTILINE)
_TABLE_HEADER = re.compile(r"^\|.*\n\|[ :|-]+\n", re.MULTILINE)
_TABLE_END = re.compile(r"\n[^|]")


class Piece(NamedTuple):
    passage: Passage
    heading: str  # the last one before its end, which is searched with it


def split(file: Attachment, size: int) -> Iterator[Piece]:
    """Passages of about `size` bytes at most, which tracks their tokens in any script. None spans two pages.

    Each pattern is searched for only nearby, since a search of megabytes would keep other threads from the GIL.
    """
    text = file.text
    for section in sections(file.name, text):
        start, line, heading, header = section.start, 1, "", ""
        while start < section.end:
            near = min(start + 2 * size, section.end)
            headings = list(_HEADING.finditer(text, start, near))
            later = (each.start() for each in headings if each.start() > start + size // 8)
            end = _end(text, start, size, next(later, near))
            heading = next((each[1] or each[2] for each in reversed(headings) if each.start() < end), heading)
            part = text[start:end]
            if body := part.strip("\n").rstrip():
                first = line + len(part) - len(part.lstrip("\n"))
                place = section.place or _lines(first, first + body.count("\n"))
                yield Piece(Passage(section.file, place, header + body), heading)
            header = _header_after(text, start, end, near, header)
            start, line = end, line + part.count("\n")


def _end(text: str, start: int, size: int, latest: int) -> int:
    window = text[start : start + size]
    length = len(window) * size // max(size, len(window.encode(errors="replace")))
    if latest <= start + length:
        return latest
    for mark in _PROSE_BREAKS if _WRAPPED_LINE.search(window) else _BREAKS:
        if (found := window.rfind(mark, length // 3, length)) >= 0:
            return start + found + len(mark)
    return start + max(length, 1)


def _header_after(text: str, start: int, end: int, near: int, header: str) -> str:
    """The first two lines of the table that goes on at `end`, if one does. `header` is that for `start`."""
    for found in _TABLE_HEADER.finditer(text, start, near):
        if found.start() < end:
            header, start = found[0], found.start()
    return "" if _TABLE_END.search(text, start, end + 1) else header


def _lines(first: int, last: int) -> str:
    return f"Line {first}" if first == last else f"Lines {first}–{last}"
