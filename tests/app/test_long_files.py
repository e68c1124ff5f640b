from PySide6.QtWidgets import QLabel

import edgespec
from edgespec import Settings
from tests.app.conftest import LETTERS
from tests.app.test_keyboard import check
from tests.chat.test_long_files import CONTEXT, FACTS, SHORT_LOG
from tests.encoders import make_embedder


def test_a_long_file_is_searched_its_passages_open_and_it_can_be_read_whole(hub, user, tiny, tmp_path):
    user.load(str(tiny(max_position_embeddings=CONTEXT)))
    user.workspace.configure(None, Settings(max_tokens=2, logit_bias=LETTERS))
    (tmp_path / "log.txt").write_text(SHORT_LOG.text)
    user.drop(str(tmp_path / "log.txt"))
    user.find("Send and Read All")
    user.window.resize(1, 1)
    (sentence,) = (label for label in user.window.findChildren(QLabel) if label.text().startswith("Too long"))
    user.until(lambda: user.all("Add Search by Meaning") and user.window.width() < 800)
    user.until(lambda: sentence.width() >= sentence.sizeHint().width())
    user.window.resize(1280, 820)
    user.send("lighthouse?")
    assert user.sees("The model saw only a part of the file log.txt")
    user.click("3 passages")
    user.click("log.txt, Page 7")
    assert user.all("log.txt, Page 7")[-1].toPlainText() == FACTS[7]
    check(user)

    user.click("Read All of It")
    user.until_idle()
    assert user.sees("The model read all of the file log.txt in parts")
    assert not user.all("Read All of It")
    assert user.saved().excerpts.whole

    hub.publish(edgespec.SUGGESTED_EMBEDDER, make_embedder(tmp_path / "embedder"))
    user.click("Add Search by Meaning")
    user.until(lambda: not user.workspace.loader.downloads.running)
    user.send("lighthouse?")
    assert user.sees("searched by words and meaning")
    assert not user.all("Add Search by Meaning")
