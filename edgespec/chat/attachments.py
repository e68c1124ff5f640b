"""Files that go with a message. They are part of its text, so every model, export and search has them."""

import io
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edgespec import limits
from edgespec.chat.formats.text_files import decode_text, read_bytes, too_big
from edgespec.errors import InputError

_PDF_BYTES = 2**30  # most of a large PDF is pictures, so a caller's limit is for its text
_PDF_HEADER_BYTES = 1024  # readers let a header begin anywhere within these
_OPENING = re.compile(r"(?:\A|\n\n)Attached file: (.+)\n(`{3,})\n")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class Attachment:
    """A file's name and text."""

    name: str
    text: str

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, limit: int = limits.PROMPT_BYTES) -> "Attachment":
        """A text file or a PDF. One with more than `limit` bytes of text is refused."""
        path = Path(path)
        data = read_bytes(path, _PDF_BYTES if _is_named_pdf(path.name) else limit)
        return cls.from_bytes(str(path), data, limit=limit)

    @classmethod
    def from_bytes(cls, name: str, data: bytes, *, limit: int = limits.PROMPT_BYTES) -> "Attachment":
        """Like `read`, for a file that is in memory. Errors give the whole `name`; the attachment has no folders."""
        named_pdf = _is_named_pdf(name)
        if data.startswith(b"%PDF-") or (named_pdf and b"%PDF-" in data[:_PDF_HEADER_BYTES]):
            text = _pdf_text(data, name, limit)
        elif named_pdf:  # often the web page that a download was answered with
            raise InputError(f"{name} is not a PDF. Download it again, or rename it if it is text.")
        elif len(data) > limit:
            raise too_big(name, limit)
        else:
            text = decode_text(data, name)
        one_line = " ".join(_NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", Path(name).name).split())
        return cls(one_line or "file", text)

    @staticmethod
    def join(text: str, attachments: Iterable["Attachment"]) -> str:
        """The content of a message: what was typed, then each file in a code fence."""
        files = [f"Attached file: {each.name}\n{fenced(each.text.rstrip())}" for each in attachments]
        return "\n\n".join(filter(None, [text, *files]))

    @classmethod
    def split(cls, content: str) -> tuple[str, tuple["Attachment", ...]]:
        """What `join` was given."""
        first = opening = _OPENING.search(content)
        found = []
        while first and opening and (end := content.find(f"\n{opening[2]}", opening.end())) >= 0:
            found.append(cls(opening[1], content[opening.end() : end]))
            end += 1 + len(opening[2])
            if end == len(content):
                return content[: first.start()], tuple(found)
            opening = _OPENING.match(content, end)
        return content, ()


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _is_named_pdf(name: str) -> bool:
    return Path(name).suffix.lower() == ".pdf"


def _pdf_text(data: bytes, name: str, limit: int) -> str:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each flaw that it repairs
    pages, size = [], 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(_NOT_TEXT.sub("", page.extract_text()).strip())
            size += len(pages[-1].encode())
            if size > limit:
                break
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} is locked with a password. Save a copy without one, and attach that.") from None
    except Exception as error:  # a damaged file raises errors of many kinds
        raise InputError(f"{name} is a damaged PDF. Open it and save it again.") from error
    if size > limit:
        raise too_big(f"The text of {name}", limit)
    if not size:
        raise InputError(f"{name} has no text, and may be a scan. Run OCR on it, or attach its pages as pictures.")
    return "\n\n".join(filter(None, pages))
