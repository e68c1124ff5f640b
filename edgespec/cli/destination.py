"""A file that a command was told to write. It never takes the place of something that would be missed."""

import contextlib
import fcntl
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from edgespec import limits
from edgespec.chat.formats.text_files import read_bytes, starts_with
from edgespec.cli import terminal
from edgespec.errors import InputError
from edgespec.session.saving.state_file import MAGIC, check_writable

_KINDS = {"edgespec": "a state file", "markdown": "a chat that edgespec wrote as Markdown", "json": "a chat in JSON"}
_MARKDOWN_START = re.compile(rb"(# .*\n\n)?## (System|User|Assistant|Tool)\n")
_JSON_KEYS = {"title", "model", "tools", "messages"}


class Destination:
    """Make one before reading the file, or before the work whose result goes there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = _stamp(path)

    def check(self, format: str) -> None:
        """Refuse a path that cannot be written, or a file of another kind than this format of an export."""
        check_writable(self.path)
        if _stamp(self.path) and self.path.stat().st_size and not _is_in_format(self.path, format):
            raise InputError(f"{self.path} exists, and is not {_KINDS[format]}. Give another name, or delete it first.")

    def write(self, save: Callable[[Path], None]) -> None:
        """If the file has changed since it was last seen, it stays, and `path` becomes a new name beside it."""
        with _locked(self.path.resolve().parent):
            if _stamp(self.path) not in (None, self._seen):
                names = (self.path.with_stem(f"{self.path.stem}-{number}") for number in itertools.count(2))
                changed, self.path = self.path, next(name for name in names if not os.path.lexists(name))
                terminal.say(f"{changed} was changed by another program meanwhile, so this goes to {self.path}.")
            save(self.path)
            self._seen = _stamp(self.path)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """Differs for each version of a file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder is locked, because a file's own lock would be gone once it is replaced."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # some network file systems have no such lock
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _is_in_format(path: Path, format: str) -> bool:
    if format == "edgespec":
        return starts_with(path, MAGIC)
    data = read_bytes(path, limits.IMPORT_BYTES)
    if format == "markdown":
        return bool(_MARKDOWN_START.match(data))
    try:
        whole = json.loads(data.partition(b"\n")[0] if path.suffix.lower() == ".jsonl" else data)
    except (ValueError, RecursionError):
        return False
    first = whole[0] if isinstance(whole, list) and whole else whole
    return isinstance(first, dict) and "messages" in first and first.keys() <= _JSON_KEYS
