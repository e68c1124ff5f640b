"""Which of a conversation's pictures a model is shown. A line of text takes the place of any other."""

from collections.abc import Sequence
from dataclasses import replace

from edgespec import limits
from edgespec.chat.messages import Message
from edgespec.errors import InputError
from edgespec.models.model import Model
from edgespec.models.tokenizer import TooLongError
from edgespec.notices import notice_once
from edgespec.pictures import SEEING_MODEL, Picture, check_count

_NO_PICTURE = "[A picture that you cannot see.]\n"
_OLD_PICTURE = "[An earlier picture that is no longer shown.]\n"


def check_pictures(model: Model, messages: Sequence[Message]) -> None:
    """Refuse only the pictures that the user has just sent: a refusal of any others would repeat at every turn."""
    earlier = (message.role for message in reversed(messages) if message.role not in ("user", "system"))
    follows_result = next(earlier, None) == "tool"  # agents send a tool's pictures in a message of the user's
    if follows_result or not (messages and messages[-1].role == "user" and messages[-1].images):
        return
    if model.vision is None:
        raise InputError(f"{model.name} cannot see pictures. Choose a model that can, such as {SEEING_MODEL}.")
    check_count(len(messages[-1].images))
    for picture in messages[-1].images:
        model.vision.check(picture)


def with_newest_pictures(model: Model, messages: Sequence[Message]) -> Sequence[Message]:
    """The messages with a line of text in place of each picture that is too old to be within the limit."""
    excess = sum(len(message.images) for message in messages) - limits.PICTURES
    if excess <= 0 or model.vision is None:
        return messages
    notice_once(f"A request has more than {limits.PICTURES} pictures, so the model sees only the newest of them.")
    shown = []
    for message in messages:
        parts = message.parts
        too_old = [place for place, part in enumerate(parts) if isinstance(part, Picture)][:excess]
        for place in too_old:
            parts[place] = _OLD_PICTURE
        excess -= len(too_old)
        shown.append(message.with_parts(parts))
    return shown


def with_usable_pictures(model: Model, turns: list[Message]) -> list[Message]:
    """The turns with a line of text in place of each picture that the model cannot take."""
    turns = [turn.with_parts(_as_seen(model, part) for part in turn.parts) if turn.images else turn for turn in turns]
    count = sum(len(turn.images) for turn in turns)
    if count > limits.PICTURES:  # as this error, so that a chat drops its oldest turns
        raise TooLongError(f"There are {count:,} pictures, over the limit of {limits.PICTURES} in one request.")
    if not (count and model.vision):
        return turns
    # A model may have written the picture's marker itself, which must then be read as text.
    return [replace(turn, tokens=()) if model.vision.marker in turn.tokens else turn for turn in turns]


def _as_seen(model: Model, part: str | Picture) -> str | Picture:
    """A part of a message, or a line of text in place of a picture that the model cannot take."""
    if isinstance(part, str):
        return part
    if model.vision is None:
        notice_once(f"{model.name} cannot see the chat's pictures, and is told only that they were there.")
        return _NO_PICTURE
    try:
        model.vision.check(part)
    except InputError:
        notice_once(f"{model.name} cannot take the shape of one of the chat's pictures, and is told that it was there.")
        return _NO_PICTURE
    return part
