"""Erasing chats for good, so that no file of the library holds any of their text."""

import contextlib
from pathlib import Path
from sqlite3 import Connection

from edgespec.chat.library import long_files, pictures, searching
from edgespec.chat.library.cache_folder import CacheFolder
from edgespec.chat.library.damage import is_sound
from edgespec.chat.library.database import Database
from edgespec.errors import EdgespecError, StateError


def trash(sql: Connection, before: float) -> list[int]:
    """The chats that were deleted before that time."""
    query = "SELECT id FROM chats WHERE (deleted IS NULL) = FALSE AND deleted > 0 AND deleted < ?"  # 0 is damage
    return [row["id"] for row in sql.execute(query, (before,))]


def is_unfinished(database: Database) -> bool:
    """Whether an erasure was cut short, after its chats were gone and before their traces were."""
    return _marker(database).exists()


def erase(database: Database, caches: CacheFolder, before: float) -> None:
    """Erase the chats that were deleted before that time, and the traces of all that were ever erased."""
    with database.writing() as sql:
        if not is_sound(sql):
            raise StateError(
                f"Nothing was erased: {database.path} is damaged, and rewriting it could lose other chats. "
                "Restore it from a backup, or export the chats that you want and then delete it."
            )
        _marker(database).touch(0o600)
        for chat in trash(sql, before):
            searching.forget(sql, chat)
            sql.execute("DELETE FROM chats WHERE id = ?", (chat,))
        pictures.erase_unshown(sql)
        long_files.erase_unattached(sql)
        searching.erase_forgotten(sql)
        kept = {row["id"] for row in sql.execute("SELECT id FROM chats")}
    caches.keep_only(kept)
    try:
        database.compact()
    except EdgespecError as error:
        raise EdgespecError(
            f"{error} The chats are gone, but traces of their text remain until the library is next opened."
        ) from error
    with contextlib.suppress(OSError):  # a marker that stays only repeats the work
        _marker(database).unlink()


def _marker(database: Database) -> Path:
    return database.path.with_name(f"{database.path.name}-erasing")
