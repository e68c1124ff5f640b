"""The text of a PowerPoint file: each slide under its number and title, with its notes and comments."""

from collections.abc import Iterator

import pptx
from pptx.slide import Slide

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
    presentation = pptx.Presentation(package.for_library("charts/|diagrams/|notesSlides/|comments/"))
    # python-pptx renames the parts of the slides when they are first asked for.
    parts = package.related(presentation.part.partname)
    names = [parts[each.get(_ID)] for each in presentation.element.iterfind("{*}sldIdLst/{*}sldId")]
    slides = [
        _slide(package, name, slide, number)
        for number, (name, slide) in enumerate(zip(names, presentation.slides, strict=True), 1)
    ]
    return (
        with_places(slides) if any(title != f"Slide {n}" or text for n, (title, text) in enumerate(slides, 1)) else ""
    )


def _slide(package: Package, part: str, slide: Slide, number: int) -> tuple[str, str]:
    """The shapes are read as XML, since python-pptx gives no SmartArt, equations or comments."""
    drawings, title, blocks = Drawings(package, part), "", []
    for shape in slide.shapes.element:
        text = joined(drawings.blocks(shape))
        if _placeholder(shape) in _TITLES and not title:
            title = one_line(text)
        elif _placeholder(shape) != "sldNum":
            blocks.append(text)
    if slide.element.get("show") in ("0", "false"):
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
