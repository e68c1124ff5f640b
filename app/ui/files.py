"""Files in and out: import, export and attachments, from dialogs, drops and the system."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QMimeData, QObject, Signal
from PySide6.QtWidgets import QFileDialog, QWidget

import edgespec

from ..open_chat import OpenChat
from ..reading import CHAT_SUFFIXES, Imported
from ..unsent import Unsent
from ..wording import counted
from ..workspace import Workspace
from .dialog_folder import DialogFolder
from .pictures import is_picture, pictures_in

_SUFFIXES = {"caches": ".edgespec", "edgespec": ".edgespec", "markdown": ".md", "json": ".json"}


class Files(QObject):
    attached = Signal(object)  # Attachment
    pictured = Signal(object)  # Picture
    imported = Signal()
    done = Signal(str)

    def __init__(self, window: QWidget, workspace: Workspace) -> None:
        super().__init__(window)
        self._window, self._workspace = window, workspace
        self._folder = DialogFolder(workspace.preferences, "folder")

    def ask_to_import(self) -> None:
        kinds = f"Chats ({' '.join('*' + suffix for suffix in CHAT_SUFFIXES)});;All files (*)"
        names, _ = QFileDialog.getOpenFileNames(self._window, "Import Chats", self._folder.path, kinds)
        for path in self._folder.chosen(names):
            self.open(path)

    def ask_to_attach(self) -> None:
        names, _ = QFileDialog.getOpenFileNames(self._window, "Attach Files", self._folder.path)
        self.attach(self._folder.chosen(names))

    def ask_for_folder(self) -> None:
        self.attach(
            self._folder.chosen([QFileDialog.getExistingDirectory(self._window, "Attach Folder", self._folder.path)])
        )

    def ask_to_export(self, kind: str) -> None:
        """`kind` is a format of `export_conversation`, or "caches"."""
        workspace, suffix = self._workspace, _SUFFIXES[kind]
        title = workspace.title
        offered = Path(self._folder.path) / ((re.sub(r"[^\w -]+", "", title)[:60].strip() or "Chat") + suffix)
        name, _ = QFileDialog.getSaveFileName(self._window, "Export Chat", str(offered), f"*{suffix}")
        if not self._folder.chosen([name]):
            return
        workspace.export(Path(name), kind, partial(self.done.emit, f"Exported {Path(name).name}"))

    def drop(self, data: QMimeData) -> None:
        if paths := [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()]:
            self._workspace.reader.sort(paths, partial(self._dropped, self._workspace.chat))
        else:
            self.attach_pictures(pictures_in(data))

    def attach_pictures(self, sources: Sequence[Path | bytes]) -> None:
        self._workspace.reader.read_pictures(sources, partial(self._arrived, self._workspace.chat))

    def open(self, path: Path) -> None:
        self._workspace.reader.import_chats(path, self._imported, self._workspace.failed.emit)

    def attach(self, paths: Sequence[Path], chat: OpenChat | None = None) -> None:
        reader, arrived = self._workspace.reader, partial(self._arrived, chat or self._workspace.chat)
        reader.read_pictures([path for path in paths if is_picture(path)], arrived)
        reader.read_attachments([path for path in paths if not is_picture(path)], arrived)

    def _arrived(self, chat: OpenChat, item: edgespec.Attachment | edgespec.Picture) -> None:
        """It goes to the chat that it was meant for, though another may be on show by now."""
        if chat.id == self._workspace.chat.id:
            (self.pictured if isinstance(item, edgespec.Picture) else self.attached).emit(item)
        else:
            unsent = Unsent(pictures=(item,)) if isinstance(item, edgespec.Picture) else Unsent(files=(item,))
            self._workspace.jobs.add_unsent(chat.id, unsent)
            self.done.emit("Attached in the chat that you left")

    def _dropped(self, chat: OpenChat, sorted_paths: tuple[list[Path], list[Path]]) -> None:
        chats, others = sorted_paths
        self.attach(others, chat)
        for path in chats:
            if path.suffix.lower() in (".edgespec", ".zip"):
                self.open(path)
            else:
                self._workspace.reader.import_or_attach(path, self._imported, partial(self._arrived, chat))

    def _imported(self, imported: Imported) -> None:
        self._workspace.chats.reveal(max(reversed(imported.chats or imported.known), key=lambda chat: chat.updated).id)
        self.imported.emit()
        known = f"; {len(imported.known):,} here already" if imported.known else ""
        self.done.emit(f"Imported {counted(len(imported.chats), 'chat')}{known}")
        if imported.skipped:
            self._workspace.noticed.emit(" ".join(imported.skipped))
