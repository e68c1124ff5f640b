import pytest

from app.preferences import Preferences, Unsent
from edgespec import Attachment, Picture
from tests.seeing import drawing, saved


@pytest.mark.parametrize("files", [7, [7], [["a"]], [["a", None]], {"a": "b"}])
def test_damaged_attachments_spare_the_unsent_text(tmp_path, files):
    preferences = Preferences(tmp_path)
    preferences.set("unsent/new", {"text": "kept", "files": files, "pictures": files})
    assert preferences.unsent(None) == Unsent("kept")


def test_a_long_file_is_kept_beside_the_preferences_until_it_is_sent(tmp_path):
    unsent = Unsent("Read", (Attachment("long.txt", "é\r\n" * 10**4), Attachment("short.txt", "Text")))
    preferences = Preferences(tmp_path)
    preferences.set_unsent(3, unsent)
    assert preferences.unsent(3).files[0].text is unsent.files[0].text  # not read again
    preferences.flush()
    written = list((tmp_path / "unsent").iterdir())
    preferences.set_unsent(3, unsent)
    preferences.flush()
    assert list((tmp_path / "unsent").iterdir()) == written
    assert Preferences(tmp_path).unsent(3) == unsent
    assert (tmp_path / "app.ini").stat().st_size < 1000
    preferences.set_unsent(3, Unsent())
    preferences.flush()
    assert not list((tmp_path / "unsent").iterdir())


def test_a_long_file_that_another_window_has_left_since_the_start_is_found(tmp_path):
    unsent = Unsent("Read", (Attachment("long.txt", "word " * 10**4),))
    first, second = Preferences(tmp_path), Preferences(tmp_path)
    second.set_unsent(3, unsent)
    second.flush()
    assert first.unsent(3) == unsent


def test_a_long_file_that_another_window_has_left_since_the_last_visit_is_found(tmp_path):
    first, second = Preferences(tmp_path), Preferences(tmp_path)
    assert not first.unsent(3)
    for word in ("one ", "other "):
        second.set_unsent(3, unsent := Unsent("Read", (Attachment("long.txt", word * 10**4),)))
        second.flush()
        first.set_unsent(3, first.unsent(3))
        first.flush()
        assert Preferences(tmp_path).unsent(3) == unsent


def test_a_picture_that_was_cut_short_is_left_out_and_written_again(tmp_path):
    preferences = Preferences(tmp_path)
    unsent = Unsent("Look", (Attachment("a.txt", "Text"),), (Picture(saved(drawing())),))
    preferences.set_unsent(3, unsent)
    (file,) = (tmp_path / "unsent").iterdir()
    file.write_bytes(file.read_bytes()[:50])
    assert preferences.unsent(3) == Unsent(unsent.text, unsent.files)
    preferences.set_unsent(3, unsent)
    assert preferences.unsent(3) == unsent
