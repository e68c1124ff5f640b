"""Conversations as JSON values, for the state file and the library. Fields that hold their default are left out."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

from edgespec import limits
from edgespec.chat.excerpts import Excerpts
from edgespec.chat.messages import Conversation, Message
from edgespec.chat.tools.definitions import definitions
from edgespec.errors import InputError, StateError
from edgespec.pictures import Picture
from edgespec.session.settings import Settings

FindPicture = Callable[[str], Picture | None]  # by its digest


def conversation_to_dict(conversation: Conversation) -> dict[str, Any]:
    """Messages name their pictures by digest, and `pictures` holds each of those once, in base64."""
    pictures = {digest: base64.b64encode(each.data).decode() for digest, each in conversation.pictures.items()}
    return {"messages": []} | _plain(replace(conversation, history=None)) | ({"pictures": pictures} if pictures else {})


def conversation_from_dict(value: object) -> Conversation:
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        find = _pictures(value.get("pictures", {})).get
        value = value | {"history": None, "messages": [_with_pictures(message, find) for message in value["messages"]]}
    conversation: Conversation = _typed(value, Conversation, "conversation")
    if not 0 <= conversation.first_in_view <= len(conversation.messages):
        raise _damaged("conversation.first_in_view")
    if conversation.bits not in (None, *limits.WEIGHT_BITS):
        raise _damaged("conversation.bits")
    try:
        definitions(conversation.tools)
    except InputError as error:
        raise _damaged("conversation.tools") from error
    for message in conversation.messages:
        _check_counts(message)
    return conversation


def message_to_dict(message: Message) -> dict[str, Any]:
    return _plain(message)


def excerpts_to_dict(excerpts: Excerpts) -> dict[str, Any]:
    return _plain(excerpts)


def excerpts_from_dict(value: object) -> Excerpts:
    return _typed(value, Excerpts, "excerpts")


def message_from_dict(value: object, find: FindPicture = lambda digest: None) -> Message:
    message: Message = _typed(_with_pictures(value, find), Message, "message")
    _check_counts(message)
    return message


def _pictures(stored: Any) -> dict[str, Picture]:
    try:
        pictures = [Picture(base64.b64decode(text)) for text in stored.values()]
    except (AttributeError, TypeError, ValueError) as error:
        raise _damaged("conversation.pictures") from error
    return {picture.digest: picture for picture in pictures}


def _with_pictures(message: object, find: FindPicture) -> object:
    """A digest that leads to no picture is left as None, which is then refused."""
    if not (isinstance(message, dict) and isinstance(message.get("images"), list)):
        return message
    return message | {"images": [find(str(digest)) for digest in message["images"]]}


def _check_counts(message: Message) -> None:
    counts = [*message.tokens, *(characters for _, characters in message.sources)]
    if counts and not 0 <= min(counts) <= max(counts) < 2**31:
        raise _damaged("message.tokens or message.sources")


def _plain(value: Any) -> Any:
    if isinstance(value, Picture):
        return value.digest
    if isinstance(value, Settings):
        return _plain(value.to_dict())
    if is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _plain(item) for field, item in pairs if item != field.default}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [item if type(item) is int else _plain(item) for item in value]
    return value


def _typed(value: object, kind: type, where: str) -> Any:
    """`value` as an instance of a dataclass. Fields that a later version has added are ignored."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        place = error.errors(include_input=False)[0]["loc"]
        raise _damaged(".".join([where, *map(str, place)])) from error


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _damaged(where: str) -> StateError:
    return StateError(f"The saved conversation is damaged: {where} is not valid. Use another copy of it.")
