"""Requests for the next message of a conversation, and for the items given to `Session.generate`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgespec.chat.messages import Conversation, Message
from edgespec.chat.prompts import fit, own_tokens, prompt_ids, waypoints
from edgespec.errors import InputError
from edgespec.models.model import Model
from edgespec.session.reply import ReplyWriter, Request
from edgespec.session.sequence import raw_request
from edgespec.session.settings import Settings

Item = str | Mapping[str, Any]


def user_message(text: str) -> Message:
    message = Message("user", text)
    if not text.strip():
        raise InputError("The prompt is empty. Give some text to answer.")
    return message


def next_request(
    model: Model, conversation: Conversation, settings: Settings, begun: Message | None = None
) -> tuple[Request, int]:
    """The request for the message that follows a conversation, which `begun` has started; and the first in view."""
    start = own_tokens(model.tokenizer, begun) if begun else []
    room = settings.max_tokens and settings.max_tokens + len(start)
    prompt, first = fit(model, conversation, room)
    request = Request(prompt=(*prompt, *start), settings=settings, chat=True, begun=len(start))
    if begun and ReplyWriter(model, request).begun_text != begun.content:  # edited, cut at a stop, or another's ids
        start = model.tokenizer.encode(_closed_thinking(model, prompt) + begun.content)
        request = replace(request, prompt=(*prompt, *start), begun=len(start))
    request = request.checked(model)
    if not model.runner.new_cache().trimmable:
        request = replace(
            request, waypoints=waypoints(model, conversation.system, conversation.messages[first:], prompt)
        )
    return request, first


def item_request(model: Model, item: Item, settings: Settings, *, raw: bool, system: str | None) -> Request:
    """Unlike a chat, a single request is never shortened to fit."""
    if not isinstance(item, str | Mapping):
        raise InputError(f"A request must be text, or an object with a prompt or messages, not {type(item).__name__}.")
    fields = {"prompt": item} if isinstance(item, str) else dict(item)
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("A request must have either a prompt or messages.")
    prompt: Any = fields.pop("prompt", None)
    listed = fields.pop("messages", None)
    settings = settings.replace(**fields)
    if raw and prompt is not None:
        return raw_request(model, prompt, settings).checked(model)
    messages = [user_message(prompt)] if listed is None else _messages(listed)
    if len(messages) > 1 and messages[0].role == "system":
        system = messages.pop(0).content
    return Request(prompt=tuple(prompt_ids(model, system, messages)), settings=settings, chat=True).checked(model)


def _messages(listed: object) -> list[Message]:
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError("messages must be a list that is not empty.")
    if not all(
        isinstance(item, Message) or (isinstance(item, Mapping) and {"role", "content"} <= set(item)) for item in listed
    ):
        raise InputError("Each of messages must be an object with a role and a content.")
    return [item if isinstance(item, Message) else Message(item["role"], item["content"]) for item in listed]


def _closed_thinking(model: Model, prompt: list[int]) -> str:
    """What ends the block of thinking, if the template has opened one."""
    marks = model.tokenizer.thinking_marks
    return f"{marks[1]}\n\n" if marks and model.tokenizer.opens_thinking(prompt) else ""
