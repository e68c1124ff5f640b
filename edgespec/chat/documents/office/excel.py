"""The text of an Excel file: each sheet under its name, as a table of values, then its comments and text boxes.

openpyxl's read-only sheets trust a sheet's stated size, and give neither merged cells nor a formula beside its value.
So the rows are streamed here, and each cell that holds anything is given to openpyxl's parser.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser

from edgespec import limits
from edgespec.chat.documents.document import OBJECTS_LEFT_OUT, Document, struck
from edgespec.chat.documents.marks import with_places
from edgespec.chat.documents.office.cell_values import moment, number_writer
from edgespec.chat.documents.office.drawings import Drawings, joined
from edgespec.chat.documents.office.package import Element, Package, attribute, child, tag_of
from edgespec.chat.documents.tables import Table

_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_ROW, _VALUE, _FORMULA = f"{_MAIN}row", f"{_MAIN}v", f"{_MAIN}f"
# Formatting a whole sheet can write a million of these.
_EMPTY_ROWS = re.compile(rb'<row r="[^<>]*+(?:(?<=/)>|>(?:<c [^<>]*+(?<=/)>)*+</row>)')
_TAGS = ("row", "col", "mergeCell", "hyperlink", "oddHeader", "oddFooter", "oleObject")
_WORKBOOK = "xl/workbook.xml"
_EAST_ASIAN_DATES = (*range(27, 37), *range(50, 59))  # built-in number formats that openpyxl takes for plain numbers
_ON = ("1", "true")
_HEADER_CODE = re.compile(r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|.)')


def read(document: Document) -> str:
    package = Package(document)
    unwanted = "worksheets/|drawings/|charts/|pivot|calcChain|externalLinks/|[cC]omments"
    with warnings.catch_warnings(action="ignore"):  # of what openpyxl would lose in saving
        workbook = openpyxl.load_workbook(
            package.for_library(unwanted), read_only=True, keep_links=False, rich_text=True
        )
    listing, parts = package.xml(_WORKBOOK), package.related(_WORKBOOK)
    values = _Values(document, workbook, attribute(child(listing, "calcPr"), "fullCalcOnLoad") in _ON)
    sheets = []
    for entry in listing.iter("{*}sheet"):
        if part := parts.get(attribute(entry, "id")):
            text = _Sheet(package, part, values).text()
            is_hidden = text and entry.get("state", "visible") != "visible"
            sheets.append((f"Sheet: {entry.get('name')}", f"(This sheet is hidden.)\n\n{text}" if is_hidden else text))
    return with_places(sheets) if any(text for _, text in sheets) else ""


class _Values:
    def __init__(self, document: Document, workbook: Any, is_uncalculated: bool) -> None:
        """A program that calculates nothing stores 0 for each formula, and marks its file as `is_uncalculated`."""
        self._document, self._workbook, self._is_uncalculated = document, workbook, is_uncalculated
        self._writers: dict[int, Callable[[float], str]] = {}
        fonts = {number for number, font in enumerate(workbook._fonts) if font.strike}
        self._struck_styles = {number for number, style in enumerate(workbook._cell_styles) if style.fontId in fonts}
        if any(style.font and style.font.strike for style in workbook._differential_styles.styles):
            document.remark("what a conditional format crosses out is not marked")

    def parser(self) -> Any:
        """One for each sheet, since it remembers shared formulas."""
        sheets = self._workbook.worksheets
        strings = sheets[0]._shared_strings if sheets else []
        return WorkSheetParser(None, strings, data_only=True, rich_text=True)  # type: ignore[arg-type]

    def text(self, parser: Any, element: Element, cell: dict[str, Any]) -> str:
        is_struck = (cell["style_id"] or 0) in self._struck_styles
        if isinstance(cell["value"], CellRichText):
            return _rich_text(cell["value"], is_struck)
        text = self._plain_text(parser, element, cell)
        return struck(text) if is_struck else text

    def _plain_text(self, parser: Any, element: Element, cell: dict[str, Any]) -> str:
        value = cell["value"]
        is_missing = (value is None and cell["data_type"] != "str") or (self._is_uncalculated and value == 0)
        if is_missing and element.find(_FORMULA) is not None:
            self._document.remark("formulas with no saved value are shown as formulas (save it in Excel to fill them)")
            formula = parser.parse_formula(element)
            return f"{getattr(formula, 'text', formula)} (not calculated)"
        match value:
            case None:
                return ""
            case str():
                return unescape(value)
            case bool():
                return str(value).upper()
            case int() | float():
                return self._writer(cell["style_id"] or 0)(value)
        return moment(value)

    def _writer(self, style: int) -> Callable[[float], str]:
        if style not in self._writers:
            number_format = "General"
            if style < len(self._workbook._cell_styles):
                cell = ReadOnlyCell(self._workbook.worksheets[0], 1, 1, None, style_id=style)
                is_date = cell.style_array.numFmtId in _EAST_ASIAN_DATES
                number_format = "yyyy-mm-dd" if is_date else cell.number_format or "General"
            self._writers[style] = number_writer(number_format, self._workbook.epoch)
        return self._writers[style]


class _Sheet:
    def __init__(self, package: Package, part: str, values: _Values) -> None:
        self._package, self._part, self._values, self._document = package, part, values, package.document
        self._parser, self._table = values.parser(), Table(package.document)
        self._links = package.related(part, "hyperlink")
        self._row = 0

    def text(self) -> str:
        after = []
        elements = self._package.stream(self._part, [_MAIN + tag for tag in _TAGS], _EMPTY_ROWS)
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
        if not len(row) or next(row.iter(_VALUE, _FORMULA, f"{_MAIN}is"), None) is None:
            return
        self._remark_if_hidden(row)
        self._parser.col_counter = 0
        for element in row:
            cell = self._parser.parse_cell(element)
            self._table.put(self._row, cell["column"], self._values.text(self._parser, element, cell))

    def _read_other(self, element: Element) -> str:
        """A line to go below the table, or nothing."""
        match tag := tag_of(element):
            case "col":
                self._remark_if_hidden(element)
            case "mergeCell":
                left, top, right, bottom = (bound or 0 for bound in range_boundaries(element.get("ref")))
                self._table.merge(top, left, bottom, right)
            case "hyperlink" if address := self._links.get(attribute(element, "id")):
                return f"Link in {element.get('ref')}: {address}"
            case "oleObject":
                self._document.remark(OBJECTS_LEFT_OUT)
            case "oddHeader" | "oddFooter" if text := _printed(element.text or ""):
                return f"{tag.removeprefix('odd')}: {text}"
        return ""

    def _remark_if_hidden(self, element: Element) -> None:
        if element.get("hidden") in _ON:
            self._document.remark("hidden rows and columns are read with the rest")

    def _comments(self) -> Iterator[str]:
        """Excel keeps a copy of each threaded comment among the plain ones."""
        for part in self._package.related(self._part, "comments").values():
            for comment in self._package.xml(part).iter("{*}comment"):
                text = "".join(each.text or "" for each in comment.iter("{*}t"))
                yield f"Comment on {comment.get('ref')}: {' '.join(unescape(text).split())}"

    def _drawings(self) -> Iterator[str]:
        for part in self._package.related(self._part, "drawing").values():
            yield from Drawings(self._package, part).blocks(self._package.xml(part))


def _rich_text(runs: CellRichText, is_cell_struck: bool) -> str:
    """A run with no font of its own has the cell's."""
    groups = groupby(runs, lambda run: bool(run.font.strike) if isinstance(run, TextBlock) else is_cell_struck)
    texts = ((unescape("".join(map(str, group))), is_struck) for is_struck, group in groups)
    return "".join(struck(text) if is_struck else text for text, is_struck in texts)


def _printed(codes: str) -> str:
    """A header's words, without the codes for its fonts and fields."""
    text = " ".join(_HEADER_CODE.sub(lambda code: "&" if code[0] == "&&" else " ", codes).split())
    return "" if text in ("Page", "Page of") else text
