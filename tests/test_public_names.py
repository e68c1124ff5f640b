"""What an editor and a type checker see of the public names."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import edgespec
import edgespec.mlx_kernels

FILLER = {"a", "an", "the", "of", "it", "its", "this", "is", "s", "get", "return", "returns"}


def public_members():
    """Each public function and class, and each method and property that edgespec gives those, by its name."""
    for module in (edgespec, edgespec.mlx_kernels):
        for name in module.__all__:
            yield name, (value := getattr(module, name))
            for member, each in inspect.getmembers_static(value) if inspect.isclass(value) else ():
                function = getattr(each, "fget", None) or getattr(each, "func", None) or getattr(each, "__func__", each)
                is_public = member == "__init__" or not member.startswith("_")
                if is_public and inspect.isfunction(function) and function.__module__.startswith("edgespec"):
                    yield f"{name}.{member}", function


def takes(given, kept):
    """Whether an argument of the type `given` may be any value of the type `kept`."""
    if isinstance(kept, UnionType):
        return all(takes(given, each) for each in get_args(kept))
    if get_origin(kept) is tuple and get_origin(given) is Sequence:
        return takes(get_args(given)[0], get_args(kept)[0])
    return given == kept or (get_origin(given) is not Mapping and any(takes(each, kept) for each in get_args(given)))


def test_no_public_function_takes_untyped_keyword_arguments():
    gathered = {
        name: parameter.annotation
        for name, member in public_members()
        if inspect.isfunction(member)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.kind is parameter.VAR_KEYWORD
    }
    assert {"Chat.send", "ModelPool.load", "Server.__init__", "Settings.replace"} <= gathered.keys()
    assert [name for name, kind in gathered.items() if kind in (Any, object, inspect.Parameter.empty)] == []


def test_the_typed_settings_are_the_fields_of_settings():
    given, kept = get_type_hints(edgespec.SettingsArguments), get_type_hints(edgespec.Settings)
    assert list(given) == [setting.name for setting in dataclasses.fields(edgespec.Settings)]
    assert [name for name in given if not takes(given[name], kept[name])] == []
    assert not edgespec.SettingsArguments.__required_keys__


def test_the_typed_options_are_those_of_load():
    options = get_type_hints(edgespec.load)
    del options["model"], options["progress"], options["return"]
    assert get_type_hints(edgespec.LoadArguments) == options
    assert not edgespec.LoadArguments.__required_keys__


def says_something(name, member):
    """A dataclass is given its signature as a docstring, and a class inherits none."""
    text = member.__doc__ or ""
    own = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return not text.startswith(f"{name}(") and len(set(re.findall("[a-z]+", text.lower())) - own - FILLER) >= 2


def test_every_public_member_has_a_docstring_that_says_more_than_its_name():
    members = {name: each for name, each in public_members() if callable(each) and not name.endswith(".__init__")}
    assert {"load", "Chat", "Chat.send", "Chat.title", "Reply.parsed", "Attachment.join"} <= members.keys()
    assert [name for name, member in members.items() if not says_something(name, member)] == []
