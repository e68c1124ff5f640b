"""The library's pictures, each kept once however many chats show it. Each function runs in its caller's transaction."""

from collections.abc import Iterable
from sqlite3 import Connection

from edgespec.chat.library.damage import DamageError, readable_rows
from edgespec.pictures import Picture


def keep(sql: Connection, chat: int, pictures: Iterable[Picture]) -> None:
    for picture in pictures:
        mending = "ON CONFLICT (digest) DO UPDATE SET data = excluded.data WHERE data != excluded.data"
        sql.execute(f"INSERT INTO pictures VALUES (?, ?) {mending}", (picture.digest, picture.data))
        sql.execute("INSERT OR IGNORE INTO shown VALUES (?, ?)", (picture.digest, chat))


def find(sql: Connection, digest: str) -> Picture:
    for column in ("digest", "+digest"):  # the plus makes SQLite scan
        for row in readable_rows(sql, f"SELECT data FROM pictures WHERE {column} = ? LIMIT 1", digest):
            if isinstance(row["data"], bytes) and (picture := Picture(row["data"])).digest == digest:
                return picture
    raise DamageError("one of its pictures cannot be read")


def erase_unshown(sql: Connection) -> None:
    sql.execute("DELETE FROM pictures WHERE digest NOT IN (SELECT digest FROM shown)")
