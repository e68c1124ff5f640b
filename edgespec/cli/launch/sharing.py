"""Whether other agents use a server that `launch` started: each holds a shared lock on a file named for its port."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from edgespec.storage import cache_folder


@contextmanager
def sharing(port: int) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # without the lock, the server only ends sooner
            fcntl.flock(held.enter_context(_lock_file(port)), fcntl.LOCK_SH)
        yield


def is_shared(port: int) -> bool:
    try:
        with _lock_file(port) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock_file(port: int) -> BinaryIO:
    (folder := cache_folder() / "launch").mkdir(parents=True, exist_ok=True)
    return (folder / f"{port}.lock").open("ab")
