"""A saved file reaches the disk itself, which on macOS takes more than fsync."""

import errno
import fcntl
import os
import stat

import pytest

import edgespec

FULL_SYNC = 51  # its number on macOS
CHAT = edgespec.Conversation(messages=(edgespec.Message("user", "Hello"),))


@pytest.fixture
def drive(monkeypatch):
    """Sets what a full sync does, as on macOS."""
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL_SYNC, raising=False)
    return lambda on_sync: monkeypatch.setattr(fcntl, "fcntl", on_sync)


def failing(number):
    def fail(descriptor, command):
        raise OSError(number, os.strerror(number))

    return fail


def test_the_bytes_are_flushed_before_the_file_has_its_name_and_the_folder_after(drive, tmp_path):
    path, syncs = tmp_path / "chat.edgespec", []
    drive(lambda opened, command: syncs.append((command, stat.S_ISDIR(os.fstat(opened).st_mode), path.exists())))
    edgespec.export_conversation(CHAT, path)
    assert syncs == [(FULL_SYNC, False, False), (FULL_SYNC, True, True)]


def test_a_share_that_has_no_full_sync_still_takes_the_file(drive, tmp_path):
    drive(failing(errno.ENOTSUP))
    edgespec.export_conversation(CHAT, tmp_path / "chat.md")
    assert "Hello" in (tmp_path / "chat.md").read_text()


def test_a_drive_that_fails_to_flush_is_an_error_and_no_file(drive, tmp_path):
    drive(failing(errno.EIO))
    with pytest.raises(edgespec.EdgespecError, match="Input/output error"):
        edgespec.export_conversation(CHAT, tmp_path / "chat.md")
    assert not list(tmp_path.iterdir())
