"""The zip of an Office file, opened within the limits."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from lxml import etree

from edgespec import limits
from edgespec.chat.documents.document import Document
from edgespec.chat.documents.kinds import ZIP_METHODS
from edgespec.chat.documents.text_files import too_big

Element = Any  # lxml has no type hints

_PIECE_BYTES = 2**16
_ROW_BYTES = 8 * 2**20  # of XML between two elements that are streamed
_XML_BYTES = 256 * 2**20  # of all the parts but the sheets
# A file saved as "Strict Open XML" differs only in its namespaces.
_STRICT = re.compile(rb'"http://purl\.oclc\.org/ooxml/(\w+)/')
_USUAL = rb'"http://schemas.openxmlformats.org/\1/2006/'


class Package:
    def __init__(self, document: Document) -> None:
        self.document = document
        self._zip = zipfile.ZipFile(io.BytesIO(document.data))
        self._members = {_key(member.filename): member for member in self._zip.infolist()}
        if sum(member.file_size for member in self._zip.infolist()) > limits.DOCUMENT_BYTES:
            raise too_big(f"{document.name}, unpacked,", limits.DOCUMENT_BYTES)
        if any(member.compress_type not in ZIP_METHODS for member in self._zip.infolist()):
            raise ValueError("Office files are only deflated")
        self._tags = self._bytes = 0

    @property
    def main(self) -> str:
        """The part that leads to all the others, such as a Word file's body."""
        (part,) = self.related("", "officeDocument").values()
        return part

    def xml(self, part: str) -> Element:
        data = _STRICT.sub(_USUAL, b"".join(self._counted_pieces(part)))
        return etree.fromstring(data, etree.XMLParser(resolve_entities=False, remove_comments=True))

    def elements(self, part: str, tag: str) -> Iterator[Element]:
        """Those with this tag, each dropped after its turn."""
        return self._streamed(self._counted_pieces(part), [tag])

    def sheet_elements(self, part: str, tags: Sequence[str], skipped: re.Pattern[bytes]) -> Iterator[Element]:
        """The same for a sheet, which has limits of its own. Most XML that is `skipped` is never parsed."""
        return self._streamed((skipped.sub(b"", piece) for piece in self._pieces(part)), tags)

    def related(self, part: str, kind: str = "") -> dict[str, str]:
        """The parts and addresses that a part refers to, by their ids. `kind` is the last word of their type."""
        folder, name = posixpath.split(part.lstrip("/"))
        if _key(listing := posixpath.join(folder, "_rels", f"{name}.rels")) not in self._members:
            return {}
        return {
            each.get("Id"): each.get("Target")
            if each.get("TargetMode") == "External"
            else posixpath.normpath(posixpath.join("/", folder, each.get("Target")))
            for each in self.xml(listing).iter("{*}Relationship")
            if kind in ("", each.get("Type").rpartition("/")[2])
        }

    def companion(self, part: str, kind: str) -> str:
        """The one part of a kind such as "styles" that goes with this one, or "" if the file lacks it."""
        usual = posixpath.join(posixpath.dirname(part), f"{kind}.xml")
        return next((name for name in (*self.related(part, kind).values(), usual) if _key(name) in self._members), "")

    def companion_xml(self, part: str, kind: str) -> Element:
        """An empty element if the file lacks it."""
        return self.xml(name) if (name := self.companion(part, kind)) else etree.Element(kind)

    def _streamed(self, pieces: Iterator[bytes], tags: Sequence[str]) -> Iterator[Element]:
        parser, held = etree.XMLPullParser(tag=tags, resolve_entities=False, remove_comments=True), 0
        for index, piece in enumerate(pieces):
            piece = piece if index else _STRICT.sub(_USUAL, piece)
            parser.feed(piece)
            if (held := held + len(piece)) > _ROW_BYTES:
                raise too_big(f"A row of {self.document.name}", _ROW_BYTES)
            element = None
            for _, element in parser.read_events():
                yield element
            if element is not None:
                parent, held = element.getparent(), 0
                element.clear()
                del parent[: parent.index(element)]
        parser.close()

    def _counted_pieces(self, part: str) -> Iterator[bytes]:
        for piece in self._pieces(part):
            self._tags, self._bytes = self._tags + piece.count(b"<"), self._bytes + len(piece)
            if self._tags > limits.OFFICE_TAGS:
                raise self.document.over_limit(limits.OFFICE_TAGS, "XML tags")
            if self._bytes > _XML_BYTES:
                raise too_big(f"The XML of {self.document.name}", _XML_BYTES)
            yield piece

    def _pieces(self, part: str) -> Iterator[bytes]:
        """Read in pieces, a member that understates its size fails its checksum before it fills the memory."""
        with self._zip.open(self._members[_key(part)]) as file:
            while piece := file.read(_PIECE_BYTES):
                if b"<!ENTITY" in piece:  # the parser would drop the text that follows each use of it
                    raise ValueError("Office files declare no entities")
                yield piece


def _key(part: str) -> str:
    """Office takes a part's name in any case, with %20 or without, and with the backslashes of programs for Windows."""
    return unquote(part).replace("\\", "/").lstrip("/").lower()


def tag_of(element: Element) -> str:
    """Without its namespace. An XML comment has none."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def attribute(element: Element, name: str, default: str = "") -> str:
    """In whichever namespace. The element may be None."""
    found = () if element is None else element.items()
    return next((value for key, value in found if key.rpartition("}")[2] == name), default)


def setting(element: Element, path: str, default: str = "") -> str:
    """The `val` of the element at a path such as "pPr/pStyle"."""
    return attribute(child(element, path), "val", default)


def is_on(switch: Element) -> bool:
    """Whether an element such as <strike/> is there, and its `val` does not turn it off."""
    return switch is not None and is_true(attribute(switch, "val", "1"))


def is_true(value: str) -> bool:
    return value.strip().lower() not in ("", "0", "false", "off")


def child(element: Element, path: str) -> Element:
    """The first at a path of tags in whichever namespace, or None."""
    for tag in path.split("/"):
        element = None if element is None else next(element.iterchildren(f"{{*}}{tag}"), None)
    return element


def within(container: Element, *tags: str) -> Iterator[Element]:
    """The children with these tags, also from inside content controls and the like."""
    for each in container:
        if tag_of(each) in tags:
            yield each
        else:
            yield from within(each[:1] if tag_of(each) == "AlternateContent" else each, *tags)
