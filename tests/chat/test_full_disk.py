import contextlib
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgespec import Conversation, EdgespecError, Library, Message, UsageError

CHAT = Conversation(messages=(Message("user", "Hi"),))


@contextlib.contextmanager
def full_disk(room=0, *, is_shown=True):
    """No file can grow past `room` bytes. A quota is not shown in a disk's free space."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        if is_shown:
            patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=room))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limit[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)


@pytest.mark.parametrize("left", ["closed", "killed", "version 1"])
def test_chats_are_read_on_a_full_disk_and_stored_again_once_there_is_room(tmp_path, home, left):
    folder = tmp_path / "odd ?#% name"
    with Library() as library:
        library.add(CHAT)
        shutil.copytree(home, folder, ignore=shutil.ignore_patterns("*-shm"))  # its chat is only in the log
    if left != "killed":
        (folder / "chats.sqlite-wal").unlink()
        shutil.copy((home if left == "closed" else Path(__file__).with_name("version_1")) / "chats.sqlite", folder)
    with full_disk():
        library, closed = Library(folder), Library(folder)
        (saved,) = library.search("東京" if left == "version 1" else "hi")
        conversation = library.load(saved.id)
        with pytest.raises(EdgespecError, match=r"the disk that holds .* is full"):
            library.add(CHAT)
        closed.close()
    with library:
        library.add(CHAT)
    with pytest.raises(UsageError, match="closed"):
        closed.chats()
    with Library(folder) as library:
        assert (len(library.chats()), library.load(saved.id)) == (2, conversation)
