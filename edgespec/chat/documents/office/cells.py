"""The text of a workbook's cells, from their XML and the strings and styles that its sheets share."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache, reduce
from itertools import groupby
from operator import itemgetter

from edgespec.chat.documents.document import struck
from edgespec.chat.documents.office.cell_values import BUILT_IN_FORMATS, iso_moment, number_writer
from edgespec.chat.documents.office.package import Element, Package, attribute, child, is_on, is_true, within

WORKBOOK = "xl/workbook.xml"
MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
VALUE, FORMULA, INLINE = f"{MAIN}v", f"{MAIN}f", f"{MAIN}is"
_TEXT, _RUN = f"{MAIN}t", f"{MAIN}r"
_ESCAPES = re.compile("(?:_x[0-9A-Fa-f]{4}_)+")

Runs = list[tuple[str, bool | None]]  # each with whether it is crossed out, or None if it has its cell's font
SharedFormulas = dict[int, tuple[str, str]]  # of one sheet, by id: the formula, and the cell for which it is written


class Cells:
    """Reads the cells of one workbook."""

    def __init__(self, package: Package, workbook: Element) -> None:
        self._document = package.document
        # A program that calculates nothing stores 0 for each formula, and asks for this.
        self._is_uncalculated = is_true(attribute(child(workbook, "calcPr"), "fullCalcOnLoad"))
        self._is_from_1904 = is_true(attribute(child(workbook, "workbookPr"), "date1904"))
        strings = package.companion(WORKBOOK, "sharedStrings")
        self._strings = [_string(each) for each in package.elements(strings, f"{MAIN}si")] if strings else []
        styles = package.companion_xml(WORKBOOK, "styles")
        codes = {int(each.get("numFmtId")): each.get("formatCode") for each in _listed(styles, "numFmts", "numFmt")}
        self._codes = BUILT_IN_FORMATS | codes
        struck_fonts = {number for number, font in enumerate(_listed(styles, "fonts", "font")) if _is_struck(font)}
        self._styles = {
            number: (int(style.get("numFmtId", 0)), int(style.get("fontId", 0)) in struck_fonts)
            for number, style in enumerate(_listed(styles, "cellXfs", "xf"))
        }
        self._writers: dict[int, Callable[[float], str]] = {}
        if any(map(_is_struck, _listed(styles, "dxfs", "font"))):
            self._document.remark("what a conditional format crosses out is not marked")

    def text(self, cell: Element, formulas: SharedFormulas) -> str:
        """A sheet's cells come in order, so that each of its shared `formulas` is known before it is used."""
        format_id, is_struck = self._styles.get(int(cell.get("s") or 0), (0, False))
        parts, kind = {part.tag: part for part in cell}, cell.get("t", "n")
        value = (parts[VALUE].text or "").strip() if VALUE in parts else ""
        if kind == "inlineStr" and INLINE in parts:
            content = _string(parts[INLINE])
        elif FORMULA in parts and self._lacks_result(kind, value):
            content = self._formula(parts[FORMULA], cell, formulas)
        else:
            content = self._value(kind, value, format_id) if value else ""
        if not isinstance(content, str):
            return _rich_text(content, is_struck)
        return struck(content) if is_struck else content

    def _value(self, kind: str, value: str, format_id: int) -> str | Runs:
        match kind:
            case "s":
                return self._strings[int(value)]
            case "b":
                return "TRUE" if is_true(value) else "FALSE"
            case "d":
                return iso_moment(value)
            case "n" if math.isfinite(number := float(value)):
                return self._writer(format_id)(int(value) if value.lstrip("+-").isdecimal() else number)
        return unescaped(value)

    def _lacks_result(self, kind: str, value: str) -> bool:
        if not value:
            return kind != "str"  # whose result may be an empty text
        return self._is_uncalculated and (value == "0" if kind == "b" else kind == "n" and float(value) == 0)

    def _formula(self, formula: Element, cell: Element, formulas: SharedFormulas) -> str:
        """Only formulas that are shown are remembered, so the limit on text bounds them too."""
        self._document.remark("formulas with no saved value are shown as formulas (save it in Excel to fill them)")
        shared_id = int(formula.get("si") or -1) if formula.get("t") == "shared" else None
        if formula.text:
            if shared_id is not None:
                formulas[shared_id] = formula.text, cell.get("r", "an earlier cell")
            return f"={formula.text} (not calculated)"
        if shared_id in formulas:
            return "={} (filled from {}, not calculated)".format(*formulas[shared_id])
        return "(a formula, not calculated)"

    def _writer(self, format_id: int) -> Callable[[float], str]:
        if format_id not in self._writers:
            self._writers[format_id] = number_writer(self._codes.get(format_id) or "General", self._is_from_1904)
        return self._writers[format_id]


def place(reference: str) -> tuple[int, int]:
    """The row and the column of a cell such as "B7", from 1. One that is left out is 0."""
    letters = reference.rstrip("0123456789")
    return int(reference[len(letters) :] or 0), _column(letters)


def unescaped(text: str) -> str:
    """Characters that XML cannot hold are written in UTF-16, as _x000D_ is."""
    return _ESCAPES.sub(lambda run: bytes.fromhex(re.sub("[_x]", "", run[0])).decode("utf-16-be", "ignore"), text)


@cache
def _column(letters: str) -> int:
    if not (found := re.fullmatch(r"\$?([A-Z]{0,3})\$?", letters.upper())):
        raise ValueError("no such column")
    return reduce(lambda number, letter: 26 * number + ord(letter) - ord("A") + 1, found[1], 0)


def _listed(styles: Element, holder: str, tag: str) -> Iterator[Element]:
    found = child(styles, holder)
    return within(() if found is None else found, tag)


def _is_struck(font: Element) -> bool:
    return is_on(child(font, "strike"))


def _string(element: Element) -> str | Runs:
    """Without the phonetic guide that Japanese text may have beside it."""
    runs: Runs = []
    for part in element:
        if part.tag == _TEXT:
            runs.append((part.text or "", None))
        elif part.tag == _RUN:
            font = child(part, "rPr")
            runs.append((part.findtext(_TEXT, ""), None if font is None else _is_struck(font)))
    has_fonts = any(is_struck is not None for _, is_struck in runs)
    return runs if has_fonts else unescaped("".join(text for text, _ in runs))


def _rich_text(runs: Runs, is_cell_struck: bool) -> str:
    groups = groupby(runs, lambda run: is_cell_struck if run[1] is None else run[1])
    texts = ((unescaped("".join(map(itemgetter(0), group))), is_struck) for is_struck, group in groups)
    return "".join(struck(text) if is_struck else text for text, is_struck in texts)
