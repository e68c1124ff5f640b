"""The saved chats that the terminal chat and the app share. docs/chats.md describes them."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from sqlite3 import Connection, Row
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

from edgespec import storage
from edgespec.chat.library import pictures, rows, searching
from edgespec.chat.library.autosave import Autosave, Stored
from edgespec.chat.library.cache_folder import CacheFolder
from edgespec.chat.library.database import Database
from edgespec.chat.messages import Conversation
from edgespec.errors import EdgespecError, InputError, UsageError
from edgespec.session.settings import Settings

if TYPE_CHECKING:
    from edgespec.chat.chat import Chat
    from edgespec.chat.session import Session

TRASH_DAYS = 30


@dataclass(frozen=True, kw_only=True)
class SavedChat:
    """One line of a list of chats. Times are seconds since the epoch."""

    id: int
    title: str
    model: str
    created: float
    updated: float
    message_count: int
    snippet: str = ""  # in search results, the text around a match


class Library:
    """Saved chats. One object belongs to one thread; any number of them may share a folder."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, cache_bytes: int = 4 * 2**30) -> None:
        self.folder = storage.data_folder() if folder is None else Path(folder)
        caches = storage.cache_folder() if folder is None else self.folder / "cache"
        self._caches = CacheFolder(caches / "chats", cache_bytes)
        self._database = Database(self.folder / "chats.sqlite")
        self._autosaves: WeakKeyDictionary[Chat, Autosave] = WeakKeyDictionary()
        with contextlib.suppress(EdgespecError):  # a full disk must not keep anyone from reading
            self._tidy()

    def chats(self, *, limit: int = 100, offset: int = 0, deleted: bool = False) -> list[SavedChat]:
        with self._database.reading() as sql:
            return [_saved(row) for row in _select(sql, [], limit, offset, deleted)]

    def search(self, text: str, *, limit: int = 100, offset: int = 0) -> list[SavedChat]:
        words = searching.words_of(text)
        with self._database.reading() as sql:
            return [_saved(row, _snippet(sql, row["id"], words)) for row in _select(sql, words, limit, offset, False)]

    def get(self, id: int) -> SavedChat:
        with self._database.reading() as sql:
            return _saved(_row(sql, id))

    def latest(self) -> SavedChat | None:
        return next(iter(self.chats(limit=1)), None)

    def load(self, id: int) -> Conversation:
        with self._database.reading() as sql:
            return rows.conversation_of(sql, _row(sql, id))

    def earlier_versions(self, id: int) -> list[Conversation]:
        """The chat as it was before each edit or regeneration, newest first."""
        with self._database.reading() as sql:
            return rows.earlier_versions(sql, _row(sql, id))

    def add(self, conversation: Conversation, *, caches: str | os.PathLike[str] | None = None) -> SavedChat:
        (saved,) = self.add_all([conversation])
        if caches is not None:
            self._caches.copy_in(saved.id, Path(caches))
        return saved

    def add_all(self, conversations: Iterable[Conversation]) -> list[SavedChat]:
        with self._database.writing() as sql:
            return [_saved(_row(sql, rows.insert(sql, conversation))) for conversation in conversations]

    def rename(self, id: int, title: str) -> None:
        with self._database.writing() as sql:
            rows.set_title(sql, _row(sql, id)["id"], title)

    def configure(self, id: int, *, system: str | None, settings: Settings, kept_defaults: Iterable[str] = ()) -> None:
        details = {"system": system, "settings": settings, "kept_defaults": tuple(kept_defaults)}
        with self._database.writing() as sql:
            rows.change_details(sql, _row(sql, id)["id"], details)

    def revert(self, id: int, version: Conversation) -> None:
        """Give a chat the messages of one of its earlier versions. What it has now becomes another of those."""
        with self._database.writing() as sql:
            rows.revert(sql, _row(sql, id), version.messages)

    def duplicate(self, id: int) -> SavedChat:
        copy = self.add(replace(self.load(id), title=f"{self.get(id).title} (copy)"))
        self._caches.duplicate(id, copy.id)
        return copy

    def delete(self, id: int) -> None:
        """Move a chat to the trash."""
        with self._database.writing() as sql:
            sql.execute("UPDATE chats SET deleted = ? WHERE id = ?", (time.time(), _row(sql, id)["id"]))

    def restore(self, id: int) -> None:
        with self._database.writing() as sql:
            sql.execute("UPDATE chats SET deleted = NULL WHERE id = ?", (_row(sql, id)["id"],))

    def empty_trash(self) -> None:
        self._purge(before=float("inf"))

    def open(self, id: int, session: "Session") -> "Chat":
        """The saved chat as a tracked `Chat`, with its caches if they were kept."""
        with self._database.reading() as sql:
            row = _row(sql, id)
            stored = Stored(id, row["revision"], rows.conversation_of(sql, row))
        chat = session.chat(stored.conversation)
        if file := self._caches.read(id):
            chat.use_caches(file)
        self._record(chat, stored)
        return chat

    def track(self, chat: "Chat") -> "Chat":
        """Store a chat that is not in the library yet, from its first message on."""
        if chat not in self._autosaves:
            if chat.on_change:
                raise UsageError("Another Library tracks this chat. Call its leave first.")
            self._record(chat, None).store(chat.conversation)
        return chat

    def id_of(self, chat: "Chat") -> int | None:
        stored = self._autosaves[chat].stored if chat in self._autosaves else None
        return stored.id if stored else None

    def leave(self, chat: "Chat") -> bool:
        """Stop tracking a chat and write its caches. Returns whether all of its text is stored."""
        if chat not in self._autosaves:
            raise UsageError("This chat is not tracked by this library. Call open or track first.")
        autosave = self._autosaves[chat]
        autosave.store(chat.conversation)
        if stored := autosave.stored:
            opened = autosave.opened
            unchanged = opened is not None and (opened.id, opened.revision) == (stored.id, stored.revision)
            if not (unchanged and self._caches.has(stored.id)) and chat.context_tokens:
                self._caches.write(stored.id, chat.save)
        del self._autosaves[chat]  # last, so that an interrupted call leaves it tracked
        chat.on_change = None
        return not autosave.failing

    def close(self) -> None:
        """Leave every tracked chat."""
        try:
            for chat in list(self._autosaves):
                self.leave(chat)
        finally:
            self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _record(self, chat: "Chat", stored: Stored | None) -> Autosave:
        autosave = self._autosaves[chat] = Autosave(self._database, stored)
        chat.on_change = autosave.on_change
        return autosave

    def _tidy(self) -> None:
        """Make searchable the replies that a killed process left in pieces, and drop old trash."""
        expiry = time.time() - TRASH_DAYS * 86400
        with self._database.reading() as sql:
            unfinished, expired = rows.unfinished(sql), _trash(sql, expiry)
        if unfinished:
            with self._database.writing() as sql:
                for row in rows.unfinished(sql):
                    rows.rewrite(sql, row["chat"], row["position"], rows.message_of(sql, row))
        if expired:
            self._purge(before=expiry)

    def _purge(self, before: float) -> None:
        with self._database.writing() as sql:
            for chat in _trash(sql, before):
                searching.forget(sql, chat)
                sql.execute("DELETE FROM chats WHERE id = ?", (chat,))
                self._caches.discard(chat)
            pictures.erase_unshown(sql)


def _row(sql: Connection, id: int) -> Row:
    valid = isinstance(id, int) and 0 < id < 2**63
    if not (row := valid and sql.execute("SELECT * FROM chats WHERE id = ?", (id,)).fetchone()):
        raise InputError(f"There is no saved chat with the id {id!r}.")
    return row


def _select(sql: Connection, words: list[str], limit: int, offset: int, deleted: bool) -> list[Row]:
    if not all(isinstance(count, int) and 0 <= count < 2**63 for count in (limit, offset)):
        raise InputError(f"limit and offset must be whole numbers of at least 0, not {limit!r} and {offset!r}.")
    condition, parameters = searching.condition(words)
    query = f"SELECT * FROM chats WHERE (deleted IS NULL) = ? AND {condition} ORDER BY updated DESC, id DESC"
    return sql.execute(f"{query} LIMIT ? OFFSET ?", (not deleted, *parameters, limit, offset)).fetchall()


def _trash(sql: Connection, before: float) -> list[int]:
    query = "SELECT id FROM chats WHERE (deleted IS NULL) = FALSE AND deleted < ?"
    return [row["id"] for row in sql.execute(query, (before,))]


def _snippet(sql: Connection, chat: int, words: list[str]) -> str:
    for word in words:
        if (position := searching.first_match(sql, chat, word)) is not None:
            return searching.snippet(searching.text_of(rows.message_at(sql, chat, position)), word)
    return ""


def _saved(row: Row, snippet: str = "") -> SavedChat:
    return SavedChat(
        id=row["id"],
        title=rows.decode(row["title"] or row["opening"]) or "New chat",
        model=rows.decode(row["model"]),
        created=row["created"],
        updated=row["updated"],
        message_count=row["message_count"],
        snippet=snippet,
    )
