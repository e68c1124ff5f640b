"""Reading the files that the user brings, off the GUI thread and without waiting for a reply or a download."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import edgespec
from edgespec import Attachment, Picture

from .engine import Engine
from .reading_process import read_attachments

T = TypeVar("T")

_JSON_SUFFIXES = (".json", ".jsonl")
CHAT_SUFFIXES = (".edgespec", *_JSON_SUFFIXES, ".zip")
_EXPORT_FILES = (
    *(
        "conversations.json",
        "conversations-*.json",
        "chat-export-*.json",
        "Conversations_*.zip",
        "*/Conversations_*.zip",
    ),
    *("thread.json", "*/thread.json", "threads/*/thread.json", "data/threads/*/thread.json"),
)


@dataclass(frozen=True)
class Imported:
    chats: list[edgespec.SavedChat]
    known: list[edgespec.SavedChat]  # those that were there already
    skipped: list[str]  # sentences


class Reader:
    def __init__(self, engine: Engine, failed: Callable[[str], None]) -> None:
        self._engine, self._failed = engine, failed

    def sort(self, paths: Sequence[Path], done: Callable[[tuple[list[Path], list[Path]]], None]) -> None:
        """`done` is given those that may hold chats, and the others."""

        def sort() -> tuple[list[Path], list[Path]]:
            chats = [path for path in paths if _may_hold_chats(path)]
            return chats, [path for path in paths if path not in chats]

        self._engine.read(sort, done, self._failed)

    def import_chats(self, path: Path, done: Callable[[Imported], None], refused: Callable[[str], None]) -> None:
        self._engine.read(partial(_import, path), done, refused)

    def read_pictures(self, sources: Sequence[Path | bytes], done: Callable[[Picture], None]) -> None:
        self._read_each(map(_picture, sources), done)

    def read_attachments(
        self, paths: Sequence[Path], done: Callable[[Attachment], None], ended: Callable[[], None]
    ) -> None:
        self._read_each(read_attachments(paths), done, ended)

    def _read_each(
        self,
        outcomes: Iterator[T | edgespec.InputError],
        done: Callable[[T], None],
        ended: Callable[[], None] = lambda: None,
    ) -> None:
        """`done` is given each that can be read, in order."""

        def read() -> None:
            for outcome in outcomes:
                if isinstance(outcome, edgespec.InputError):
                    self._engine.post(self._failed, str(outcome))
                else:
                    self._engine.post(done, outcome)

        def fail(sentence: str) -> None:
            ended()
            self._failed(sentence)

        self._engine.read(read, lambda _: ended(), fail)


def _picture(source: Path | bytes) -> Picture | edgespec.InputError:
    try:
        return Picture.read(source)
    except edgespec.InputError as error:
        return error


def _may_hold_chats(path: Path) -> bool:
    """Safari unpacks an export. A project that has a chat among its other files is no export."""
    if not os.path.isdir(path):  # noqa: PTH112
        return path.suffix.lower() in CHAT_SUFFIXES
    files = (each for pattern in ("[!.]*", "[!.]*/[!.]*") for each in path.glob(pattern) if not os.path.isdir(each))  # noqa: PTH112
    is_export = any(any(path.glob(name)) for name in _EXPORT_FILES)
    return is_export or all(each.suffix in _JSON_SUFFIXES for each in files)


def _import(path: Path) -> Imported:
    conversations, skipped = edgespec.import_conversations(path)
    with edgespec.Library() as library:
        if path.suffix.lower() == ".edgespec" and len(conversations) == 1:
            return Imported([library.add(conversations[0], caches=path)], [], skipped)
        return Imported(*library.add_missing(conversations), skipped)
