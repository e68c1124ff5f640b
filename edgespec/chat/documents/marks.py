"""The lines of a document's text that say which page, sheet, slide or file of a folder follows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from edgespec.chat.documents.text_files import one_line

_PLACE = r"Page \d+|Sheet: .+|Slide \d+(?:: .+)?"
_OPENING = r"\[(?<![^\n]\[)"  # a bracket that begins a line. With ^ first, a search would be many times slower
_PLACE_MARK = re.compile(rf"{_OPENING}(?P<place>{_PLACE})\]$", re.MULTILINE)
_FILE_MARK = re.compile(rf"{_OPENING}File: (?P<file>.+)\]$", re.MULTILINE)


@dataclass(frozen=True)
class Section:
    """A run of an attachment's text with no mark in it."""

    file: str  # in a folder, the folder's name and the path within it
    place: str  # "Page 3", "Sheet: Sales" or "Slide 2: Plans"; empty if the file has none
    start: int
    end: int


def with_places(parts: Iterable[tuple[str, str]]) -> str:
    """Each text under the mark of its place, such as "Page 3"."""
    return "\n\n".join(_marked(place, text, _PLACE_MARK) for place, text in parts)


def with_files(files: Iterable[tuple[str, str]]) -> str:
    """Each text under the mark of its path within a folder."""
    return "\n\n".join(_marked(f"File: {path}", text, _FILE_MARK) for path, text in files)


def sections(name: str, text: str) -> Iterator[Section]:
    """The sections of an attachment, in order. A folder's name ends in a slash."""
    files = _between(_FILE_MARK, text, 0, len(text)) if name.endswith("/") else [("", 0, len(text))]
    for path, first, last in files:
        for place, start, end in _between(_PLACE_MARK, text, first, last):
            yield Section(name + path, place, start, end)


def _marked(mark: str, text: str, marks: re.Pattern[str]) -> str:
    """A line of the text that would pass for a mark is indented."""
    return f"[{one_line(mark)}]\n" + marks.sub(r" \g<0>", text).rstrip()


def _between(marks: re.Pattern[str], text: str, start: int, end: int) -> Iterator[tuple[str, int, int]]:
    label = ""
    for mark in marks.finditer(text, start, end):
        if label or text[start : mark.start()].strip():
            yield label, start, mark.start()
        label, start = mark[1], min(mark.end() + 1, end)
    yield label, start, end
