"""The caches of saved chats: one state file each, under a cap on their total size."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgespec.errors import EdgespecError, StateError
from edgespec.notices import notice
from edgespec.session.saving.state_file import StateFile, read_state, writing


@dataclass(frozen=True)
class CacheFolder:
    """Everything here is disposable, so a failure is a notice and never an error."""

    folder: Path
    cap_bytes: int

    def has(self, chat: int) -> bool:
        return os.access(self._path(chat), os.R_OK)

    def read(self, chat: int) -> StateFile | None:
        if not self.has(chat):
            return None
        self._note_use(chat)
        try:
            return read_state(self._path(chat))
        except StateError:
            notice("This chat's cache is damaged, so the chat will be read again.")
            self.discard(chat)
            return None

    def write(self, chat: int, save: Callable[[Path], None]) -> None:
        try:
            if self.cap_bytes:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                save(self._path(chat))
                self._note_use(chat)
                if self._path(chat).stat().st_size > self.cap_bytes:
                    self.discard(chat)
                    notice("This chat's cache is over the size limit, so the chat will be read again when opened.")
        except (EdgespecError, OSError) as error:
            notice(f"This chat's cache was not kept, so the chat will be read again when opened: {error}")
        self._evict()

    def copy_in(self, chat: int, source: Path) -> None:
        def copy(path: Path) -> None:
            with source.open("rb") as original, writing(path) as file:
                shutil.copyfileobj(original, file)

        self.write(chat, copy)

    def duplicate(self, chat: int, copy: int) -> None:
        if self.has(chat):
            self.copy_in(copy, self._path(chat))

    def discard(self, chat: int) -> None:
        with contextlib.suppress(OSError):
            self._path(chat).unlink()

    def keep_only(self, chats: set[int]) -> None:
        """Delete all other caches, and those that a kill left half written. Each holds its chat's text."""
        kept = set(map(self._path, chats))
        for path in {*self.folder.glob("*.edgespec"), *self.folder.glob(".edgespec-*.partial")} - kept:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                notice(f"{path} may hold the text of an erased chat, and cannot be deleted: {error.strerror}.")

    def _note_use(self, chat: int) -> None:
        """Eviction goes by last use, and the file system's own clock is too coarse to order two uses."""
        with contextlib.suppress(OSError):
            os.utime(self._path(chat), ns=(time.time_ns(), time.time_ns()))

    def _evict(self) -> None:
        with contextlib.suppress(OSError):  # another process may be evicting too
            files = {path: path.stat() for path in self.folder.glob("*.edgespec")}
            total = 0
            for path, status in sorted(files.items(), key=lambda file: -file[1].st_mtime_ns):
                total += status.st_size
                if total > self.cap_bytes:
                    path.unlink(missing_ok=True)

    def _path(self, chat: int) -> Path:
        return self.folder / f"{chat}.edgespec"
