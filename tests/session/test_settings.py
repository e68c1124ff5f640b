from dataclasses import fields
from typing import get_type_hints

from edgespec.session.settings import Settings, SettingsArguments


def test_the_keyword_arguments_are_the_fields_of_settings():
    assert list(get_type_hints(SettingsArguments)) == [setting.name for setting in fields(Settings)]
    assert not SettingsArguments.__required_keys__
