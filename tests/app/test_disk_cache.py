from contextlib import closing
from urllib.parse import urlsplit

from PySide6.QtGui import QGuiApplication

from tests.app.test_serving import ask, taken_port  # noqa: F401


def test_neither_a_chat_nor_a_request_is_kept_where_deleting_a_chat_would_not_reach(taken_port, chatting, home):  # noqa: F811
    user = chatting
    user.click("Serve models")
    user.click("Copy the address")
    user.send("A message that is long enough to be worth caching.")
    with closing(ask(urlsplit(QGuiApplication.clipboard().text()), max_tokens=3)):
        user.until(lambda: user.find("Requests").count() and "Done" in user.find("Requests").item(0).text())
    user.restart()  # which waits for any write
    assert (home / "cache").exists() and not (home / "cache" / "prefixes").exists()
