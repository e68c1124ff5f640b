"""Files in and out: import, export and attachments, from dialogs, drops and the system."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import QMimeData, QObject, Signal
from PySide6.QtWidgets import QFileDialog, QWidget

import edgespec

from ..reading import Imported
from ..wording import counted
from ..workspace import Workspace
from .pictures import is_picture, pictures_in

_CHAT_SUFFIXES = (".edgespec", ".json", ".jsonl", ".zip")
_SUFFIXES = {"caches": ".edgespec", "edgespec": ".edgespec", "markdown": ".md", "json": ".json"}


class Files(QObject):
    attached = Signal(object)  # Attachment
    pictured = Signal(object)  # Picture
    imported = Signal()
    done = Signal(str)

    def __init__(self, window: QWidget, workspace: Workspace) -> None:
        super().__init__(window)
        self._window, self._workspace = window, workspace

    def ask_to_import(self) -> None:
        kinds = f"Chats ({' '.join('*' + suffix for suffix in _CHAT_SUFFIXES)});;All files (*)"
        for name in QFileDialog.getOpenFileNames(self._window, "Import Chats", str(Path.home()), kinds)[0]:
            self.open(Path(name))

    def ask_to_attach(self) -> None:
        names, _ = QFileDialog.getOpenFileNames(self._window, "Attach Files", str(Path.home()))
        self.attach([Path(name) for name in names])

    def ask_to_export(self, kind: str) -> None:
        """`kind` is a format of `export_conversation`, or "caches"."""
        workspace, suffix = self._workspace, _SUFFIXES[kind]
        title = workspace.title
        offered = Path.home() / ((re.sub(r"[^\w -]+", "", title)[:60].strip() or "Chat") + suffix)
        name, _ = QFileDialog.getSaveFileName(self._window, "Export Chat", str(offered), f"*{suffix}")
        if not name:
            return
        path, confirmation = Path(name), f"Exported {Path(name).name}"
        if kind == "caches":
            workspace.save_with_caches(path, lambda: self.done.emit(confirmation))
            return
        try:
            edgespec.export_conversation(replace(workspace.chat.conversation, title=title), path, format=kind)
            self.done.emit(confirmation)
        except edgespec.EdgespecError as error:
            workspace.failed.emit(str(error))

    def drop(self, data: QMimeData) -> None:
        if paths := [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()]:
            self.attach([path for path in paths if not _may_hold_chats(path)])
            for path in paths:
                if _may_hold_chats(path):
                    self._drop_chats(path)
        else:
            self.attach_pictures(pictures_in(data))

    def attach_pictures(self, sources: Sequence[Path | bytes]) -> None:
        self._workspace.reader.read_pictures(sources, self.pictured.emit)

    def open(self, path: Path, refused: Callable[[str], None] | None = None) -> None:
        self._workspace.reader.import_chats(path, self._imported, refused or self._workspace.failed.emit)

    def attach(self, paths: Sequence[Path]) -> None:
        self.attach_pictures([path for path in paths if is_picture(path)])
        self._workspace.reader.read_attachments([path for path in paths if not is_picture(path)], self.attached.emit)

    def _drop_chats(self, path: Path) -> None:
        """JSON that holds no chat is attached."""
        self.open(path, (lambda _: self.attach([path])) if path.suffix.lower() in (".json", ".jsonl") else None)

    def _imported(self, imported: Imported) -> None:
        self._workspace.chats.reveal(imported.chats[-1].id)
        self.imported.emit()
        self.done.emit(f"Imported {counted(len(imported.chats), 'chat')}")
        if imported.skipped:
            self._workspace.noticed.emit(" ".join(imported.skipped))


def _may_hold_chats(path: Path) -> bool:
    return path.suffix.lower() in _CHAT_SUFFIXES or path.is_dir()  # Safari unpacks an export
