"""From a conversation to the prompt that the model sees."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from edgespec import limits
from edgespec.chat.attachments import Attachment
from edgespec.chat.messages import Message
from edgespec.chat.template.rendering import Renderer, own_tokens
from edgespec.errors import InputError
from edgespec.models.model import Model
from edgespec.models.prompt import Prompt, shared_length
from edgespec.models.tokenizer import TooLongError
from edgespec.notices import notice_once
from edgespec.pictures import SEEING_MODEL, Picture, check_count

_PLACE = "\ue000edgespec\ue001"  # stands for a reply, to find where a template puts it
_NO_PICTURE = "[A picture that you cannot see.]\n"
_OLD_PICTURE = "[An earlier picture that is no longer shown.]\n"


def waypoints(model: Model, renderer: Renderer, messages: Sequence[Message], prompt: Prompt) -> tuple[int, ...]:
    """Where the first message and the last begin, where the last ends, and where the newest files end.

    There another conversation, an edit, another question, or a template that rewrites a reply, branches off.
    """
    others = [[Message("user", _PLACE)], [*messages[:-1], replace(messages[-1], content=_PLACE)]]
    for index in [index for index, message in enumerate(messages) if message.files][-1:]:
        asked = replace(messages[index], content=Attachment.join(_PLACE, messages[index].files))
        others.append([*messages[:index], asked])
    try:
        branches = [prompt_of(model, renderer, other) for other in others]
        branches.append(prompt_of(model, renderer, messages, reply=False))
    except InputError:  # they only save time
        return ()
    return tuple(max(0, shared_length(prompt.content, branch.content) - 1) for branch in branches)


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


def prompt_of(model: Model, renderer: Renderer, messages: Sequence[Message], *, reply: bool = True) -> Prompt:
    vision, messages = model.vision, renderer.arrange(messages)
    messages = [
        each.with_parts(_as_seen(model, part) for part in each.parts) if each.images else each for each in messages
    ]
    pictures = [picture for message in messages for picture in message.images]
    if not pictures or vision is None:
        return Prompt.of(_ids(model, renderer, messages, lambda shown: renderer.text(shown, reply=reply)))
    if len(pictures) > limits.PICTURES:  # as this error, so that a chat drops its oldest turns
        raise TooLongError(f"There are {len(pictures):,} pictures, over the limit of {limits.PICTURES} in one request.")
    # A model may have written the marker itself, which must then be read as text.
    messages = [replace(each, tokens=()) if vision.marker in each.tokens else each for each in messages]
    ids = _ids(model, renderer, messages, lambda shown: vision.padded(renderer.text(shown, reply=reply)))
    return vision.prompt(ids, pictures, renderer.framing.image_tiles)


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


def _ids(
    model: Model, renderer: Renderer, messages: list[Message], render: Callable[[list[Message]], str]
) -> list[int]:
    """An unchanged reply keeps the ids that it was generated as, which tokenizing its text might not give."""
    tokenizer, text = model.tokenizer, render(messages)
    plain = tokenizer.encode_escaped(text, start=not tokenizer.has_template, most=model.context_length)
    replies = [message for message in messages if message.tokens and message.content]
    if not replies or not tokenizer.has_template:
        return plain
    blanked = [replace(each, content=_PLACE) if each.tokens and each.content else each for each in messages]
    escape = renderer.traits.escape_reply
    ids: list[int] = []
    done = at = 0  # characters of the text that are tokenized, and that are accounted for
    for frame, message in zip(render(blanked).split(_PLACE), replies, strict=False):
        found = text.startswith(frame, at) and _content_end(text, at + len(frame), escape(message.content))
        if not found:
            break
        at = found
        own = own_tokens(tokenizer, message)
        written = tokenizer.decode(own)
        if form := next((each for each in (written, escape(written)) if text.endswith(each, done, at)), ""):
            ids += tokenizer.encode_escaped(text[done : at - len(form)]) + own
            done = at
    ids += tokenizer.encode_escaped(text[done:])
    # Some tokenizers put a space before each piece of text.
    return ids if tokenizer.decode(ids) == tokenizer.decode(plain) else plain


def _content_end(text: str, start: int, content: str) -> int | None:
    forms = (content, content.lstrip("\n"), content.strip())
    return next((start + len(form) for form in forms if text.startswith(form, start)), None)
