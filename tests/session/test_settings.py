from dataclasses import fields

import pytest

import edgespec
from edgespec.errors import InputError
from edgespec.session.settings import Settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": ["a"] * 1025}, "1,025 strings, over the limit of 1,024"),
        ({"stop": ["a" * 65_536, "b"]}, "65,537 characters, over the limit of 65,536"),
        ({"stop_tokens": [[1]] * 1025}, "1,025 lists, over the limit of 1,024"),
        ({"stop_tokens": [[1] * 65_537]}, "65,537 tokens, over the limit of 65,536"),
        ({"no_repeat_ngram": 129}, "129, over the limit of 128"),
    ],
)
def test_what_would_slow_other_requests_is_refused_but_opens_in_a_stored_chat(tiny, tmp_path, settings, message):
    with edgespec.load(tiny(), draft="none") as session:
        with pytest.raises(InputError, match=message):
            session.submit("a", **settings)
        session.chat(edgespec.Conversation(settings=Settings(**settings))).save(tmp_path / "chat")
        assert session.resume(tmp_path / "chat").settings == Settings(**settings)


@pytest.mark.parametrize("name", [setting.name for setting in fields(Settings)])
def test_every_setting_refuses_a_value_of_another_kind_by_name(name):
    with pytest.raises(InputError, match=f"^{name} must"):
        Settings(**{name: object()})
