"""A file that a command was told to write. It never takes the place of something that would be missed."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from edgespec.cli import terminal


class Destination:
    """Make one before reading the file, or before the work whose result goes there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = _stamp(path)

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
