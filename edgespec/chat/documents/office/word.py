"""The text of a Word file, as Markdown: its headers, body, footers, notes and comments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from edgespec.chat.documents.document import OBJECTS_LEFT_OUT, Document, raised, struck
from edgespec.chat.documents.office.drawings import Drawings, equation, joined, linked
from edgespec.chat.documents.office.numbering import Numbering
from edgespec.chat.documents.office.package import Element, Package, attribute, child, is_on, setting, tag_of, within
from edgespec.chat.documents.tables import Table

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NOTE_MARKS = {"footnote": "", "endnote": "e", "comment": "c"}  # what precedes the number of each kind
_TRACKED = "tracked changes are read as accepted"


def read(document: Document) -> str:
    package = Package(document)
    main = package.main
    numbering = Numbering(package.companion_xml(main, "numbering"))
    styles = _styles(package.companion_xml(main, "styles"))
    shared = _Shared(package, styles, numbering, {kind: {} for kind in _NOTE_MARKS})
    body = _Story(shared, main).text(child(package.xml(main), "body"))
    return joined([*_margins(shared, main, "header"), body, *_margins(shared, main, "footer"), *_notes(shared, main)])


@dataclass(frozen=True)
class _Style:
    heading: int = 0  # its level, from 1
    list_id: str = ""
    list_level: int = 0

    def changed_by(self, properties: Element) -> "_Style":
        if properties is None:
            return self
        outline = int(setting(properties, "outlineLvl", str(self.heading - 1)))  # 9 is body text
        level = int(setting(properties, "numPr/ilvl", str(self.list_level)))
        return _Style((outline + 1) % 10, setting(properties, "numPr/numId", self.list_id), level)


@dataclass(frozen=True)
class _Shared:
    package: Package
    styles: dict[str, _Style]
    numbering: Numbering
    notes: dict[str, dict[str, int]]  # for each kind, the numbers of those referred to so far, by id


class _Story:
    """The text of one part, such as the body or a header."""

    def __init__(self, shared: _Shared, part: str) -> None:
        self._shared, self._document = shared, shared.package.document
        self._drawings = Drawings(shared.package, part)
        self._open_tables = 0

    def text(self, container: Element) -> str:
        return joined(map(self._block, within(container, "p", "tbl", "altChunk")))

    def _block(self, element: Element) -> str:
        if tag_of(element) == "altChunk":  # another file, which Word merges when it opens this one
            self._document.remark(OBJECTS_LEFT_OUT)
            return ""
        if not len(element):
            return ""
        return self._paragraph(element) if tag_of(element) == "p" else self._table(element)

    def _paragraph(self, paragraph: Element) -> str:
        properties = child(paragraph, "pPr")
        style = self._shared.styles.get(setting(properties, "pStyle"), _Style()).changed_by(properties)
        floating: list[str] = []
        text = self._inline(paragraph, floating).strip()
        is_deleted = not text and child(properties, "rPr/del") is not None
        label = (
            self._shared.numbering.next_label(style.list_id, style.list_level)
            if style.list_id and not is_deleted
            else ""
        )
        if text and label:
            text = f"{'  ' * min(style.list_level, 8) * (not style.heading)}{label} {text}"
        if not self._open_tables:  # a table counts its own
            self._document.spend(len(text))
            text = f"{'#' * min(style.heading, 6)} {text}" if text and style.heading else text
        return joined([text, *floating])

    def _inline(self, element: Element, floating: list[str]) -> str:
        """The text in the line. That of text boxes and charts is added to `floating`."""
        match tag := tag_of(element):
            case "t":
                return element.text or ""
            case "pPr" | "rPr" | "sdtPr" | "rt":
                return ""
            case "del" | "moveFrom":
                self._document.remark(_TRACKED)
                return ""
            case "ins" | "moveTo":
                self._document.remark(_TRACKED)
            case "r" if is_on(child(element, "rPr/vanish")):
                self._document.remark("hidden text is left out")
                return ""
            case "footnoteReference" | "endnoteReference" | "commentReference":
                kind = tag.removesuffix("Reference")
                numbers = self._shared.notes[kind]
                return f"[^{_NOTE_MARKS[kind]}{numbers.setdefault(attribute(element, 'id'), len(numbers) + 1)}]"
            case "oMath":
                return equation(element)
            case "sym":
                return self._symbol(element)
            case "checkBox":
                state = child(element, "checked")
                return "[x]" if is_on(child(element, "default") if state is None else state) else "[ ]"
            case "ddList":
                entries = [attribute(entry, "val") for entry in element.iter("{*}listEntry")]
                return "".join(entries[int(setting(element, "result", "0")) :][:1])
            case "AlternateContent":
                return self._inline(element[0], floating)
            case "txbxContent":
                floating.append(self.text(element))
                return ""
            case "docPr" if description := element.get("descr"):
                floating.append(f"[Picture: {description}]")
            case "pic" | "imagedata" | "OLEObject" | "contentPart" | "chart" | "relIds":
                floating.extend(block for block in self._drawings.blocks(element) if tag != "pic")
                return ""
        text = _CHARACTERS.get(tag) or "".join([self._inline(each, floating) for each in element])
        if tag == "p":
            return re.sub(r"(?<!~)~~~~(?!~)", "", text)  # between two runs that are both crossed out
        if tag == "hyperlink":
            return linked(text, self._drawings.related.get(attribute(element, "id"), ""))
        return _as_it_looks(text, child(element, "rPr")) if tag == "r" else text

    def _symbol(self, symbol: Element) -> str:
        character = chr(int(attribute(symbol, "char", "F000"), 16))
        if character < "\ue000":
            return character
        self._document.remark("characters of symbol fonts are shown as \N{REPLACEMENT CHARACTER}")
        return "\N{REPLACEMENT CHARACTER}"

    def _table(self, element: Element) -> str:
        table = Table(self._document)
        self._open_tables += 1
        tops: dict[int, int] = {}  # by column, the row in which the last cell began
        merged: dict[tuple[int, int], tuple[int, int]] = {}
        for index, row in enumerate(within(element, "tr")):
            column = int(setting(row, "trPr/gridBefore", "0"))
            for cell in within(row, "tc"):
                width, merging = int(setting(cell, "tcPr/gridSpan", "1")), child(cell, "tcPr/vMerge")
                if merging is None or attribute(merging, "val") == "restart" or column not in tops:
                    tops[column] = index
                table.put(index, column, self.text(cell))
                merged[tops[column], column] = index, column + width - 1
                column += width
        for first, last in merged.items():
            table.merge(*first, *last)
        self._open_tables -= 1
        return table.text(nested=self._open_tables > 0)


def _margins(shared: _Shared, main: str, kind: str) -> list[str]:
    """The different headers or footers. A page number alone is no text."""
    parts = shared.package.related(main, kind).values()
    texts = dict.fromkeys(_Story(shared, part).text(shared.package.xml(part)) for part in parts)
    return [
        f"{kind.capitalize()}:{chr(10) if '|' in text else ' '}{text}"
        for text in texts
        if text and not text.isdecimal()
    ]


def _notes(shared: _Shared, main: str) -> Iterator[str]:
    for kind, mark in _NOTE_MARKS.items():
        for part in shared.package.related(main, f"{kind}s").values():
            story = _Story(shared, part)
            notes = {attribute(note, "id"): note for note in shared.package.xml(part)}
            for key, number in list(shared.notes[kind].items()):
                if key in notes:
                    author = f"Comment by {attribute(notes[key], 'author') or 'someone'}: " if kind == "comment" else ""
                    yield f"[^{mark}{number}]: {author}{story.text(notes[key])}"


def _styles(part: Element) -> dict[str, _Style]:
    elements = {attribute(each, "styleId"): each for each in part.iterchildren("{*}style")}

    def resolved(key: str, seen: tuple[str, ...]) -> _Style:
        if key not in elements or key in seen:
            return _Style()
        style = resolved(setting(elements[key], "basedOn"), (*seen, key))
        # Built-in styles are stored under their English names in every language.
        if named := re.fullmatch(r"title|heading ([1-9])", setting(elements[key], "name").lower()):
            style = _Style(int(named[1] or 1), style.list_id, style.list_level)
        return style.changed_by(child(elements[key], "pPr"))

    return {key: resolved(key, ()) for key in elements}


def _as_it_looks(text: str, look: Element) -> str:
    """LibreOffice may write a superscript as smaller text in a higher position."""
    if look is None or not len(look):
        return text
    is_higher = setting(look, "position", "0")[0] not in "-0" and bool(setting(look, "sz"))
    text = raised(text) if is_higher or setting(look, "vertAlign") == "superscript" else text
    return struck(text) if any(map(is_on, look.iterchildren("{*}strike", "{*}dstrike"))) else text
