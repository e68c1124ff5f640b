"""Files that go with a message. They are part of its text, so every model, export and search has them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edgespec import limits
from edgespec.chat.documents.text_files import NOT_TEXT, decode_text, read_bytes, too_big
from edgespec.errors import InputError

_PDF_BYTES = 2**30  # most of a large PDF is pictures, so a caller's limit is for its text
_PDF_HEADER_BYTES = 1024  # readers let a header begin anywhere within these
_OPENING = re.compile(r"(?:\A|\n\n)Attached file: (.+)\n(`{3,})\n")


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
            from edgespec.chat.documents.pdfs import pdf_text

            text = pdf_text(data, name, limit)
        elif named_pdf:  # often the web page that a download was answered with
            raise InputError(f"{name} is not a PDF. Download it again, or rename it if it is text.")
        elif len(data) > limit:
            raise too_big(name, limit)
        else:
            text = decode_text(data, name)
        one_line = " ".join(NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", Path(name).name).split())
        return cls(one_line or "file", text)

    @staticmethod
    def join(text: str, attachments: Iterable["Attachment"]) -> str:
        """The content of a message: each file in a code fence, then what was typed.

        With the files first, another question about them begins with the same tokens, and reuses their KV cache.
        """
        files = [f"Attached file: {each.name}\n{fenced(each.text.rstrip())}" for each in attachments]
        return "\n\n".join(filter(None, [*files, text]))

    @classmethod
    def split(cls, content: str) -> tuple[str, tuple["Attachment", ...]]:
        """What `join` was given. Stored messages may also have their files after what was typed."""
        opening = _OPENING.search(content)
        before, found = content[: opening.start()] if opening else "", []
        end = 0
        while opening and (closing := _closing(opening[2]).search(content, opening.end())):
            found.append(cls(opening[1], content[opening.end() : closing.start()]))
            end = closing.end()
            opening = _OPENING.match(content, end)
        after = content[end:].removeprefix("\n\n")
        return (before or after, tuple(found)) if found and not (before and after) else (content, ())


File = str | os.PathLike[str] | Attachment
Files = File | Iterable[File]


def read_attachments(files: Files) -> list[Attachment]:
    """Read each path. One may be given alone."""
    listed = [files] if isinstance(files, str | os.PathLike | Attachment) else files
    return [file if isinstance(file, Attachment) else Attachment.read(file) for file in listed]


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _closing(fence: str) -> re.Pattern[str]:
    return re.compile(rf"\n{fence}(?=\n\n|\Z)")


def _is_named_pdf(name: str) -> bool:
    return Path(name).suffix.lower() == ".pdf"
