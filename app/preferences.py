"""What the app remembers between runs, apart from the chats."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PySide6.QtCore import QSettings

from edgespec import Attachment, Picture

from .long_texts import LongTexts

T = TypeVar("T")

_LONGEST_INLINE = 2**14  # characters of a file in app.ini, all of which is written again at each change


@dataclass(frozen=True)
class Unsent:
    """A message that no model has taken yet."""

    text: str = ""
    files: tuple[Attachment, ...] = ()
    pictures: tuple[Picture, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.text.strip() or self.files or self.pictures)

    @property
    def typed(self) -> str:
        return self.text.strip("\n").rstrip()

    def followed_by(self, other: "Unsent") -> "Unsent":
        text = "\n\n".join(filter(None, (self.text, other.text)))
        return Unsent(text, self.files + other.files, self.pictures + other.pictures)


class Preferences:
    """JSON values in an INI file. One that is missing or damaged reads as its default."""

    def __init__(self, folder: Path) -> None:
        self._store = QSettings(str(folder / "app.ini"), QSettings.Format.IniFormat)
        self._beside = folder / "unsent"  # the pictures and long files of unsent messages, named by chat
        self._long = LongTexts(self._beside)

    def get(self, key: str, default: T) -> T:
        try:
            value = json.loads(str(self._store.value(key)))
        except ValueError:
            return default
        return value if isinstance(value, type(default)) else default

    def set(self, key: str, value: Any) -> None:
        self._store.setValue(key, json.dumps(value))
        self._store.sync()

    def set_secret(self, key: str, value: str) -> None:
        """From now on only the user can read the file."""
        with contextlib.suppress(OSError):  # then it cannot be written either
            Path(self._store.fileName()).touch()
            Path(self._store.fileName()).chmod(0o600)
        self.set(key, value)

    def unsent(self, chat_id: int | None) -> Unsent:
        match self.get(f"unsent/{chat_id or 'new'}", dict[str, Any]()):
            case {"text": str(text), **rest}:
                return Unsent(
                    text,
                    self._read_files(chat_id, rest.get("files")),
                    self._read_pictures(chat_id, rest.get("pictures")),
                )
        return Unsent()

    def chats_with_unsent(self) -> list[int]:
        """The ids of the saved chats that have an unsent message."""
        names = (key.removeprefix("unsent/") for key in self._store.allKeys() if key.startswith("unsent/"))
        return [int(name) for name in names if name.isdecimal()]

    def set_unsent(self, chat_id: int | None, unsent: Unsent) -> None:
        key = f"unsent/{chat_id or 'new'}"
        names = [_picture_name(chat_id, picture) for picture in unsent.pictures]
        beside = {name: picture.data for name, picture in zip(names, unsent.pictures, strict=True)}
        long = [file.text for file in unsent.files if len(file.text) > _LONGEST_INLINE]
        kept = iter(self._long.keep(str(chat_id or "new"), long))
        files = [
            {"name": file.name, "kept": next(kept)} if len(file.text) > _LONGEST_INLINE else (file.name, file.text)
            for file in unsent.files
        ]
        with contextlib.suppress(OSError):  # as QSettings does; the window still has them
            self._write_beside(chat_id, beside)
        if unsent:
            self.set(key, {"text": unsent.text, "files": files, "pictures": names})
        else:
            self._store.remove(key)
            self._store.sync()

    def flush(self) -> None:
        """Wait until all is written."""
        self._long.flush()

    def _pictures_beside(self, chat_id: int | None) -> list[Path]:
        return [path for path in self._beside.glob(f"{chat_id or 'new'}-*") if not path.suffix]

    def _read_files(self, chat_id: int | None, stored: object) -> tuple[Attachment, ...]:
        owner, found = str(chat_id or "new"), []
        for each in stored if isinstance(stored, list) else ():
            match each:
                case [str(name), str(text)]:
                    found.append(Attachment(name, text))
                case {"name": str(name), "kept": str(kept)} if long := self._long.text(owner, kept):
                    found.append(Attachment(name, long))
        return tuple(found)

    def _read_pictures(self, chat_id: int | None, names: object) -> tuple[Picture, ...]:
        """A file that a kill cut short has another digest than its name says, and is left out."""
        pictures = (Picture(path.read_bytes()) for path in self._pictures_beside(chat_id))
        whole = {_picture_name(chat_id, picture): picture for picture in pictures}
        return tuple(whole[name] for name in map(str, names) if name in whole) if isinstance(names, list) else ()

    def _write_beside(self, chat_id: int | None, wanted: dict[str, bytes]) -> None:
        for path in self._pictures_beside(chat_id):
            if path.name in wanted and path.stat().st_size == len(wanted[path.name]):
                del wanted[path.name]
            else:
                path.unlink()
        for name, data in wanted.items():
            self._beside.mkdir(mode=0o700, exist_ok=True)
            (self._beside / name).write_bytes(data)


def _picture_name(chat_id: int | None, picture: Picture) -> str:
    return f"{chat_id or 'new'}-{picture.digest}"
