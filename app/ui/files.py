"""Files in and out: import, export and attachments, from dialogs, drops and the system."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import QMimeData, QObject, Signal
from PySide6.QtWidgets import QFileDialog, QWidget

import edgespec

from ..reading import CHAT_SUFFIXES, Imported
from ..wording import counted
from ..workspace import Workspace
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

    def ask_to_import(self) -> None:
        kinds = f"Chats ({' '.join('*' + suffix for suffix in CHAT_SUFFIXES)});;All files (*)"
        names, _ = QFileDialog.getOpenFileNames(self._window, "Import Chats", self._last_folder(), kinds)
        for path in self._chosen(names):
            self.open(path)

    def ask_to_attach(self) -> None:
        names, _ = QFileDialog.getOpenFileNames(self._window, "Attach Files", self._last_folder())
        self.attach(self._chosen(names))

    def ask_for_folder(self) -> None:
        self.attach(
            self._chosen([QFileDialog.getExistingDirectory(self._window, "Attach Folder", self._last_folder())])
        )

    def ask_to_export(self, kind: str) -> None:
        """`kind` is a format of `export_conversation`, or "caches"."""
        workspace, suffix = self._workspace, _SUFFIXES[kind]
        title = workspace.title
        offered = Path(self._last_folder()) / ((re.sub(r"[^\w -]+", "", title)[:60].strip() or "Chat") + suffix)
        name, _ = QFileDialog.getSaveFileName(self._window, "Export Chat", str(offered), f"*{suffix}")
        if not self._chosen([name]):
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
            self._workspace.reader.sort(paths, self._dropped)
        else:
            self.attach_pictures(pictures_in(data))

    def attach_pictures(self, sources: Sequence[Path | bytes]) -> None:
        self._workspace.reader.read_pictures(sources, self.pictured.emit)

    def open(self, path: Path) -> None:
        self._workspace.reader.import_chats(path, self._imported, self._workspace.failed.emit)

    def attach(self, paths: Sequence[Path]) -> None:
        self.attach_pictures([path for path in paths if is_picture(path)])
        self._workspace.reader.read_attachments([path for path in paths if not is_picture(path)], self.attached.emit)

    def _dropped(self, sorted_paths: tuple[list[Path], list[Path]]) -> None:
        chats, others = sorted_paths
        self.attach(others)
        for path in chats:
            if path.suffix.lower() in (".edgespec", ".zip"):
                self.open(path)
            else:
                self._workspace.reader.import_or_attach(path, self._imported, self.attached.emit)

    def _last_folder(self) -> str:
        folder = self._workspace.preferences.get("folder", "")
        return folder if os.path.isdir(folder) else str(Path.home())  # noqa: PTH112 (Path's raises where it may not look)

    def _chosen(self, names: Sequence[str]) -> list[Path]:
        """The next dialog opens where these were chosen."""
        if paths := [Path(name) for name in names if name]:
            self._workspace.preferences.set("folder", str(paths[0].parent))
        return paths

    def _imported(self, imported: Imported) -> None:
        self._workspace.chats.reveal(max(reversed(imported.chats or imported.known), key=lambda chat: chat.updated).id)
        self.imported.emit()
        known = f"; {len(imported.known):,} here already" if imported.known else ""
        self.done.emit(f"Imported {counted(len(imported.chats), 'chat')}{known}")
        if imported.skipped:
            self._workspace.noticed.emit(" ".join(imported.skipped))
