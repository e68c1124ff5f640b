import functools

import pytest

from edgespec import import_conversations
from tests.chat.dialects import Actor, write_dialect


@pytest.fixture(scope="session")
def dialect_folder(tmp_path_factory):
    return functools.cache(lambda *options: write_dialect(tmp_path_factory.mktemp("dialect"), *options))


@pytest.fixture
def actor(dialect_folder, monkeypatch):
    """Returns an `Actor` that speaks one of `DIALECTS`."""
    return lambda *options: Actor(dialect_folder(*options), monkeypatch)


@pytest.fixture
def imported(tmp_path):
    def run(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return import_conversations(tmp_path / "file")

    return run
