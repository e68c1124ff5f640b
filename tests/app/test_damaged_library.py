"""The app with a library in which one chat is damaged."""

from edgespec import Conversation, Message


def test_a_damaged_chat_is_refused_and_the_others_open(user, home, qtbot):
    first, second = user.workspace.library.add_all(
        Conversation(messages=(Message("user", text), Message("assistant", f"About {text}")))
        for text in ("tea", "rain")
    )
    user.workspace.show(second.id)
    user.quit()
    file = home / "chats.sqlite"
    file.write_bytes(file.read_bytes().replace(b"About rain", bytes(10)))
    user.start()
    assert user.titles() == ["rain", "tea"] and user.workspace.chat.id is None
    with qtbot.captureExceptions() as raised:  # which the app's own hook shows in the window
        user.open_chat("rain")
    assert "Saved chat 2 is damaged: message 2" in str(raised[0][1])
    user.open_chat("tea")
    user.until(lambda: user.replies() == ["About tea"])
    assert user.workspace.chat.id == first.id
