"""Text as people really save it: in any Unicode encoding, with any line ends."""

import codecs
import contextlib
import os
import re
from pathlib import Path
from typing import IO

from edgespec import limits
from edgespec.errors import InputError
from edgespec.notices import notice

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_RARE_CONTROLS = re.compile("[\x00-\x06\x0e-\x19]")  # leaves out the controls that logs hold, such as bell and escape
_LATIN = re.compile("[\t\n\r -~]")


def read_text(path: str | os.PathLike[str], *, limit: int = limits.PROMPT_BYTES) -> str:
    """The text of a file, with "\\n" line ends. A binary file, or one of more than `limit` bytes, is refused."""
    return decode_text(read_bytes(Path(path), limit), str(path))


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_big(str(path), limit)
            return read_at_most(file, limit, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def starts_with(path: Path, magic: bytes) -> bool:
    """Whether an ordinary file begins with these bytes. A pipe is left unread, since it can be read only once."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(magic)) == magic
    return False


def read_at_most(file: IO[bytes], limit: int, name: str) -> bytes:
    """Read in pieces, since a pipe or a zipped file has no size that can be trusted."""
    pieces, size = [], 0
    while piece := file.read(2**20):
        pieces.append(piece)
        size += len(piece)
        if size > limit:
            raise too_big(name, limit)
    return b"".join(pieces)


def too_big(name: str, limit: int) -> InputError:
    size = f"{limit // 2**20:,} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
    return InputError(f"{name} is over the limit of {size}. Split it into smaller parts.")


def decode_text(data: bytes, name: str) -> str:
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode(encoding, errors="replace")
        damaged = text.count("\ufffd")
        if encoding == "utf-8" and len(text) - len(text.encode("ascii", "ignore")) < 2 * damaged:
            text = data.decode("cp1252", errors="replace")  # most of what is not ASCII is not UTF-8 either
            remark = f"{name} is not Unicode text, so it was read as Windows-1252."
        else:
            remark = f"{name} has bytes that are not valid {encoding.removesuffix('-sig').upper()}, shown as \ufffd."
        if not _is_binary(text):
            notice(remark)
    if _is_binary(text):
        raise InputError(f"{name} is not text. Save it as UTF-8 text first.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_binary(text: str) -> bool:
    sample = text[:65536]
    return "\0" in text or len(_RARE_CONTROLS.findall(sample)) > 1 + len(sample) // 32


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    if b"\0" not in start or len(data) % 2:
        return "utf-8"
    # With no mark, the right wide encoding is the one that turns the zero bytes into Latin letters and spaces.
    samples = {name: start.decode(name, "replace") for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
    scores = {
        name: len(_LATIN.findall(sample)) / len(sample)
        for name, sample in samples.items()
        if not _is_binary(sample) and "\ufffd" not in sample[:-1]
    }
    best = max(scores, key=scores.__getitem__, default="utf-8")
    return best if scores.get(best, 0) > 0.1 else "utf-8"
