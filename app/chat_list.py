"""Changes to the list of saved chats."""

import sys

from PySide6.QtCore import QObject, Signal

import edgespec


class ChatList(QObject):
    changed = Signal()
    erasing = Signal(object)  # a chat's id
    wants_shown = Signal(object)  # a chat's id, or None for a new chat

    def __init__(self, library: edgespec.Library) -> None:
        super().__init__()
        self._library = library
        self._deleted: list[int] = []  # the chats that Undo can bring back

    def add(self, conversation: edgespec.Conversation) -> None:
        self.reveal(self._library.add(conversation).id)

    def duplicate(self, chat_id: int) -> None:
        self.reveal(self._library.duplicate(chat_id).id)

    def rename(self, chat_id: int, title: str) -> None:
        self._library.rename(chat_id, title)
        self.changed.emit()

    def delete(self, chat_id: int) -> None:
        self._library.delete(chat_id)
        self._deleted.append(chat_id)
        self.reveal(None)

    def restore(self, chat_id: int) -> None:
        self._library.restore(chat_id)
        self._deleted = [other for other in self._deleted if other != chat_id]
        self.reveal(chat_id)

    def undo_deletion(self) -> None:
        if self._deleted:
            self.restore(self._deleted[-1])

    def forget_deletions(self) -> None:
        self._deleted.clear()

    def erase_deleted(self) -> None:
        for chat in self._library.chats(limit=sys.maxsize, deleted=True):
            self.erasing.emit(chat.id)
        self._library.empty_trash()
        self.forget_deletions()

    def reveal(self, chat_id: int | None) -> None:
        """List and show a chat that has just been added."""
        self.changed.emit()
        self.wants_shown.emit(chat_id)
