import gc

import pytest

from app.main import Application
from tests.app.user import User
from tests.tiny import make_model


@pytest.fixture(scope="session")
def qapp():
    return Application()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(make_model(tmp_path_factory.mktemp("model") / "tiny", max_position_embeddings=65536))


@pytest.fixture
def user(qtbot, monkeypatch):
    user = User(qtbot, monkeypatch)
    yield user
    user.quit()


@pytest.fixture(scope="module", autouse=True)
def refrozen():
    """Unloading a model thaws the garbage collector, which would slow every later test that closes a session."""
    yield
    gc.freeze()
