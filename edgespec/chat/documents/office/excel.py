"""The text of an Excel file: each sheet under its name, as a table of values, then its comments and text boxes."""

import re
from collections.abc import Iterator

from edgespec import limits
from edgespec.chat.documents.document import OBJECTS_LEFT_OUT, Document
from edgespec.chat.documents.marks import with_places
from edgespec.chat.documents.office.cells import (
    FORMULA,
    INLINE,
    MAIN,
    VALUE,
    WORKBOOK,
    Cells,
    SharedFormulas,
    place,
    unescaped,
)
from edgespec.chat.documents.office.drawings import Drawings, joined
from edgespec.chat.documents.office.package import Element, Package, attribute, is_true, tag_of
from edgespec.chat.documents.tables import Table

_ROW, _CELL = f"{MAIN}row", f"{MAIN}c"
# Formatting a whole sheet can write a million of these.
_EMPTY_ROWS = re.compile(rb'<row r="[^<>]*+(?:(?<=/)>|>(?:<c [^<>]*+(?<=/)>)*+</row>)')
_TAGS = ("row", "col", "mergeCell", "hyperlink", "oddHeader", "oddFooter", "oleObject")
_HEADER_CODE = re.compile(r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|.)')


def read(document: Document) -> str:
    package = Package(document)
    listing, parts = package.xml(WORKBOOK), package.related(WORKBOOK)
    cells = Cells(package, listing)
    sheets = []
    for entry in listing.iter("{*}sheet"):
        if part := parts.get(attribute(entry, "id")):
            text = _Sheet(package, part, cells).text()
            is_hidden = text and entry.get("state", "visible") != "visible"
            sheets.append((f"Sheet: {entry.get('name')}", f"(This sheet is hidden.)\n\n{text}" if is_hidden else text))
    return with_places(sheets) if any(text for _, text in sheets) else ""


class _Sheet:
    """Its rows are streamed, and the size that it states is not trusted."""

    def __init__(self, package: Package, part: str, cells: Cells) -> None:
        self._package, self._part, self._cells, self._document = package, part, cells, package.document
        self._table = Table(package.document)
        self._formulas: SharedFormulas = {}
        self._links = package.related(part, "hyperlink")
        self._row = 0

    def text(self) -> str:
        after = []
        elements = self._package.sheet_elements(self._part, [MAIN + tag for tag in _TAGS], _EMPTY_ROWS)
        for count, element in enumerate(elements):
            if count > 2 * limits.TABLE_ROWS:  # as many again for its links and merged cells
                raise self._document.over_limit(limits.TABLE_ROWS, "rows in a table")
            if element.tag == _ROW:
                self._read_row(element)
            elif line := self._read_other(element):
                self._document.spend(len(line))
                after.append(line)
        return joined([self._table.text(), "\n".join([*after, *self._comments()]), *self._drawings()])

    def _read_row(self, row: Element) -> None:
        self._row = int(float(row.get("r", self._row + 1)))
        if not len(row) or next(row.iter(VALUE, FORMULA, INLINE), None) is None:
            return
        self._remark_if_hidden(row)
        column = 0
        for cell in row.iterchildren(_CELL):
            column = place(cell.get("r", ""))[1] or column + 1
            self._table.put(self._row, column, self._cells.text(cell, self._formulas))

    def _read_other(self, element: Element) -> str:
        """A line to go below the table, or nothing."""
        match tag := tag_of(element):
            case "col":
                self._remark_if_hidden(element)
            case "mergeCell":
                corners = element.get("ref").split(":")
                self._table.merge(*place(corners[0]), *place(corners[-1]))
            case "hyperlink" if address := self._links.get(attribute(element, "id")):
                return f"Link in {element.get('ref')}: {address}"
            case "oleObject":
                self._document.remark(OBJECTS_LEFT_OUT)
            case "oddHeader" | "oddFooter" if text := _printed(element.text or ""):
                return f"{tag.removeprefix('odd')}: {text}"
        return ""

    def _remark_if_hidden(self, element: Element) -> None:
        if is_true(element.get("hidden", "")):
            self._document.remark("hidden rows and columns are read with the rest")

    def _comments(self) -> Iterator[str]:
        """Excel keeps a copy of each threaded comment among the plain ones."""
        for part in self._package.related(self._part, "comments").values():
            for comment in self._package.xml(part).iter("{*}comment"):
                text = "".join(each.text or "" for each in comment.iter("{*}t"))
                yield f"Comment on {comment.get('ref')}: {' '.join(unescaped(text).split())}"

    def _drawings(self) -> Iterator[str]:
        for part in self._package.related(self._part, "drawing").values():
            yield from Drawings(self._package, part).blocks(self._package.xml(part))


def _printed(codes: str) -> str:
    """A header's words, without the codes for its fonts and fields."""
    text = " ".join(_HEADER_CODE.sub(lambda code: "&" if code[0] == "&&" else " ", codes).split())
    return "" if text in ("Page", "Page of") else text
