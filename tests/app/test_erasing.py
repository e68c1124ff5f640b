"""Erase for Good, with what the app keeps beside the library."""

from app.preferences import Unsent
from edgespec import Conversation, Message


def test_the_unsent_text_of_an_erased_chat_goes_with_it(user, home):
    def is_on_disk():
        return any(b"zebrafinch" in path.read_bytes() for path in home.rglob("*") if path.is_file())

    user.workspace.chats.add(Conversation(messages=(Message("user", "Hello"),)))
    user.workspace.chat.unsent = Unsent("zebrafinch")
    user.workspace.delete()
    assert is_on_disk()
    user.workspace.chats.erase_deleted()
    assert not is_on_disk()
