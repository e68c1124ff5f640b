"""The text of a PowerPoint file: each slide under its number and title, with its notes and comments."""

from collections.abc import Iterator

from edgespec.chat.documents.document import Document
from edgespec.chat.documents.marks import with_places
from edgespec.chat.documents.office.drawings import Drawings, joined
from edgespec.chat.documents.office.package import Element, Package, attribute, child
from edgespec.chat.documents.text_files import one_line

_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_TITLES = ("title", "ctrTitle")
_NOT_NOTES = ("sldNum", "sldImg", "hdr", "ftr", "dt")


def read(document: Document) -> str:
    package = Package(document)
    parts, listed = package.related(package.main), package.xml(package.main).iterfind("{*}sldIdLst/{*}sldId")
    slides = [_slide(package, parts[each.get(_ID)], number) for number, each in enumerate(listed, 1)]
    return (
        with_places(slides) if any(title != f"Slide {n}" or text for n, (title, text) in enumerate(slides, 1)) else ""
    )


def _slide(package: Package, part: str, number: int) -> tuple[str, str]:
    slide, drawings, title, blocks = package.xml(part), Drawings(package, part), "", []
    for shape in child(slide, "cSld/spTree"):
        text = joined(drawings.blocks(shape))
        if _placeholder(shape) in _TITLES and not title:
            title = one_line(text)
        elif _placeholder(shape) != "sldNum":
            blocks.append(text)
    if slide.get("show") in ("0", "false"):
        blocks.insert(0, "(This slide is hidden.)")
    text = joined([*blocks, *_notes(package, part), *_comments(package, part)])
    package.document.spend(len(text))
    return f"Slide {number}: {title}" if title else f"Slide {number}", text


def _notes(package: Package, slide: str) -> Iterator[str]:
    for part in package.related(slide, "notesSlide").values():
        shapes = [each for each in child(package.xml(part), "cSld/spTree") if _placeholder(each) not in _NOT_NOTES]
        drawings = Drawings(package, part)
        if text := joined(block for shape in shapes for block in drawings.blocks(shape)):
            yield f"Notes: {text}"


def _comments(package: Package, slide: str) -> Iterator[str]:
    for part in package.related(slide, "comments").values():
        for comment in package.xml(part).iter("{*}text", "{*}txBody"):  # as older and newer versions write them
            yield f"Comment: {joined(Drawings(package, part).blocks(comment)) or comment.text or ''}"


def _placeholder(shape: Element) -> str:
    return attribute(child(shape, "nvSpPr/nvPr/ph"), "type")
