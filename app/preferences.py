"""What the app remembers between runs, apart from the chats."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from PySide6.QtCore import QSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Unsent:
    """A message that no model has taken yet."""

    text: str = ""
    files: tuple[tuple[str, str], ...] = ()  # (name, contents)

    @property
    def message(self) -> str:
        parts = [self.text.strip("\n").rstrip()]
        for name, contents in self.files:
            fence = "```"
            while fence in contents:
                fence += "`"
            parts.append(f"{name}:\n{fence}\n{contents.rstrip()}\n{fence}")
        return "\n\n".join(filter(None, parts))

    def followed_by(self, other: "Unsent") -> "Unsent":
        return Unsent("\n\n".join(filter(None, (self.text, other.text))), self.files + other.files)


class Preferences:
    """JSON values in an INI file. One that is missing or damaged reads as its default."""

    def __init__(self, folder: Path) -> None:
        self._store = QSettings(str(folder / "app.ini"), QSettings.Format.IniFormat)

    def get(self, key: str, default: T) -> T:
        try:
            value = json.loads(str(self._store.value(key)))
        except ValueError:
            return default
        return value if isinstance(value, type(default)) else default

    def set(self, key: str, value: Any) -> None:
        self._store.setValue(key, json.dumps(value))
        self._store.sync()

    def unsent(self, chat_id: int | None) -> Unsent:
        stored: dict[str, Any] = self.get(f"unsent/{chat_id or 'new'}", {})
        return Unsent(stored.get("text", ""), tuple(map(tuple, stored.get("files", ()))))

    def set_unsent(self, chat_id: int | None, unsent: Unsent) -> None:
        key = f"unsent/{chat_id or 'new'}"
        if unsent.message:
            self.set(key, asdict(unsent))
        else:
            self._store.remove(key)
            self._store.sync()
