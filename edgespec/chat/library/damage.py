"""Reading around damage in the library's file.

SQLite keeps no checksums. A damaged page may raise, but may as well give too few rows or rows of nulls. So readers
check what they get, and where a lookup fails, they scan the table, which needs neither its index nor its order.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from sqlite3 import Connection, Row

from edgespec.errors import StateError
from edgespec.notices import notice_once

_NO_DAMAGE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY)
_UNREADABLE = (sqlite3.SQLITE_IOERR_READ, sqlite3.SQLITE_IOERR_SHORT_READ, sqlite3.SQLITE_IOERR_CORRUPTFS)


class DamageError(StateError):
    """Part of one chat cannot be read. The message is the cause, for `refusing` to put in a sentence."""


@contextmanager
def detecting(part: str) -> Iterator[None]:
    """Whatever shows damage in the block becomes a `DamageError` about that part."""
    try:
        yield
    except DamageError:
        raise
    except StateError as error:
        raise DamageError(f"{part} is not valid") from error
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.ProgrammingError) or not _shows_damage(error.sqlite_errorcode):
            raise
        raise DamageError(f"{part} cannot be read ({error})") from error


@contextmanager
def refusing(chat: int) -> Iterator[None]:
    """Damage in the block refuses the chat, with its cause."""
    try:
        with detecting("part of it"):
            yield
    except DamageError as cause:
        raise StateError(
            f"Saved chat {chat} is damaged: {cause}. It is left as it is. Restore the library from a backup to open it."
        ) from cause


def readable_rows(sql: Connection, query: str, *parameters: object) -> Iterator[Row]:
    """The rows of a query, up to any damage."""
    with suppress(DamageError), detecting("a table"):
        yield from sql.execute(query, parameters)


def is_sound(sql: Connection, table: str | None = None) -> bool:
    """Whether SQLite finds no fault in a table and its indexes, or in the whole file. It reads all of that."""
    return [row[0] for row in readable_rows(sql, f"PRAGMA integrity_check({table or 1})")] == ["ok"]


def notice_damage() -> None:
    """Say that damage was read around."""
    notice_once("The file of saved chats is partly damaged. Export the chats that matter, or restore it from a backup.")


def _shows_damage(code: int) -> bool:
    """Even a query can fail to write. SQLite has then rolled its transaction back, so the caller must not go on."""
    primary = code & 0xFF
    return code in _UNREADABLE if primary == sqlite3.SQLITE_IOERR else primary not in _NO_DAMAGE
