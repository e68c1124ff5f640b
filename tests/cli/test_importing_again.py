"""`/import` of what was imported before."""

from edgespec import Library
from tests.chat.test_importing import lines
from tests.chat.test_importing_apps import CLAUDE, open_webui


def test_a_second_import_adds_only_what_is_new(edgespec, model, tmp_path):
    (tmp_path / "one.json").write_text(lines(CLAUDE))
    (tmp_path / "two.json").write_text(lines(CLAUDE, open_webui({"content": "At six."})))
    result = edgespec("chat", "-m", model, stdin="/import one.json\n/import one.json\n/import two.json")
    assert result.err.count("imported before: 1.") == 2
    with Library() as library:
        assert len(library.chats()) == 2
