"""The files that go with a message: those of `-f`, `--image` and `/attach`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edgespec.chat.attachments import Attachment
from edgespec.chat.documents.listing import details
from edgespec.cli.terminal import remark
from edgespec.pictures import Picture, check_count, read_pictures

# With some kinds that cannot be read, so that their refusal names those that can.
_PICTURE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".heic",
    ".heif",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
)


@dataclass(frozen=True)
class Attached:
    files: tuple[Attachment, ...] = ()
    pictures: tuple[Picture, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.files or self.pictures)

    def adding(self, paths: Iterable[Path] | None, images: Iterable[Path] | None = None) -> "Attached":
        """Each of `paths` is a picture if its suffix says so, and otherwise a document or a folder."""
        paths = list(paths or ())
        shown = [*(images or ()), *filter(_is_picture, paths)]
        check_count(len(self.pictures) + len(shown))
        files = [Attachment.read(path) for path in paths if not _is_picture(path)]
        for file in files:
            for line in details(file.entries):
                remark(line, dim=True)
        return Attached((*self.files, *files), (*self.pictures, *read_pictures(shown)))

    def message(self, text: str) -> str:
        return Attachment.join(text, self.files)

    def __str__(self) -> str:
        """In one line."""
        files = [f"[{file.name}, {len(file.text):,} characters]" for file in self.files]
        return " ".join([*files, *map(_described, self.pictures)])


def shown(part: str | Picture) -> str:
    """A part of a message, with only the names of its files."""
    if isinstance(part, Picture):
        return _described(part)
    text, files = Attachment.split(part)
    return "\n".join(filter(None, [str(Attached(files)), text]))


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in _PICTURE_SUFFIXES


def _described(picture: Picture) -> str:
    return f"[picture, {picture.size[0]} × {picture.size[1]}]"
