import gc

import pytest

from app.main import Application
from app.ui.text import MarkdownView
from edgespec import Settings
from tests.app.user import User
from tests.tiny import make_model

LETTERS = dict.fromkeys(b"abcdefgh", 100.0)  # a bias under which a tiny model writes plain text and never ends


@pytest.fixture(scope="session")
def qapp():
    return Application()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(make_model(tmp_path_factory.mktemp("model") / "tiny", max_position_embeddings=65536))


@pytest.fixture
def view(qtbot):
    view = MarkdownView("Reply")
    qtbot.addWidget(view)
    view.resize(500, 100)
    view.show()
    return view


@pytest.fixture
def user(qtbot, monkeypatch):
    user = User(qtbot, monkeypatch)
    yield user
    user.quit()


@pytest.fixture
def chatting(user, model):
    """The tiny model is loaded as its own drafter, and its replies have 12 letters."""
    user.load(model, drafter=model)
    user.workspace.configure(None, Settings(max_tokens=12, logit_bias=LETTERS, draft_tokens=3))
    return user


@pytest.fixture(autouse=True)
def collector(monkeypatch):
    """The app thaws the collector to unload a model, which here would walk all the tests' libraries for a second."""
    for name in ("freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda: None)
