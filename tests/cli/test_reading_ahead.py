"""The terminal chat reads while the user types."""

import sys
import threading
from queue import SimpleQueue

from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from edgespec import Attachment, Chat, Library
from edgespec.cli import chat_input
from edgespec.cli.main import run
from tests.chat.test_reading_ahead import FILE, MESSAGE, QUESTION, TAIL, unread


def test_a_file_and_the_text_so_far_are_read_but_no_command(model, tmp_path, monkeypatch):
    read, read_ahead, seen = SimpleQueue(), Chat.read_ahead, []

    def noting(chat, text, **options):
        has_more = read_ahead(chat, text, **options)
        if not has_more:
            read.put(Attachment.join(text, options.get("files", ())))
        return has_more

    def user(keys):
        try:
            for typed in ("/history", f"\x15{QUESTION}", "\r"):
                seen.append(read.get(timeout=120))
                keys.send_text(typed)
            seen.append(read.get(timeout=120))
        finally:
            keys.close()

    (tmp_path / FILE.name).write_text(FILE.text)
    monkeypatch.setattr(Chat, "read_ahead", noting)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(chat_input, "create_output", lambda **_: DummyOutput())
    with create_pipe_input() as keys, create_app_session(keys):
        threading.Thread(target=user, args=(keys,)).start()
        assert run(["chat", "-m", str(model), "-f", str(tmp_path / FILE.name), "--max-tokens", "2"]) == 0
    assert seen == [Attachment.join("", [FILE])] * 2 + [MESSAGE, ""]
    with Library() as library:
        assert unread(library.load(library.latest().id).messages[-1]) == TAIL
