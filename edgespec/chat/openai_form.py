"""Messages in the shape of OpenAI's chat API."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from edgespec.chat.messages import Message
from edgespec.errors import InputError
from edgespec.pictures import Picture, check_count
from edgespec.session.output.tool_calls import ToolCall, tool_call

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_PICTURE_PARTS = ("image_url", "input_image")


def messages_from(listed: object) -> list[Message]:
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError("messages must be a list that is not empty.")
    contents = [item.get("content") for item in listed if isinstance(item, Mapping)]
    check_count(sum(is_picture(part) for parts in contents if isinstance(parts, list | tuple) for part in parts))
    return [item if isinstance(item, Message) else _message(item) for item in listed]


def message_to_openai(message: Message) -> dict[str, Any]:
    extras = {
        "reasoning_content": message.thinking,
        "tool_calls": list(message.tool_calls),
        "tool_call_id": message.tool_call_id,
    }
    content = [_written(part) for part in message.parts] if message.images else message.content
    return {"role": message.role, "content": content} | {key: it for key, it in extras.items() if it}


def is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PICTURE_PARTS


def picture_from(part: Mapping[str, Any]) -> Picture:
    url = part.get("image_url")
    return Picture.from_data_url(url.get("url") if isinstance(url, Mapping) else url)


def joined(parts: Iterable[str | Picture]) -> Iterator[str | Picture]:
    """With a line break between two parts of text."""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        yield from ["\n".join(map(str, alike))] if is_text else alike


def calls_from(listed: object) -> tuple[ToolCall, ...]:
    """Arguments may be JSON text or an object."""
    if not isinstance(listed, list | tuple):
        raise InputError(f"tool_calls must be a list, not {type(listed).__name__}.")
    calls = []
    for call in listed:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InputError("Each of tool_calls must be an object with a function that has a name and arguments.")
        arguments = function.get("arguments") or "{}"
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(tool_call(str(call.get("id") or ""), function["name"], written))
    return tuple(calls)


def _message(item: object) -> Message:
    if not (isinstance(item, Mapping) and "role" in item and ("content" in item or item.get("tool_calls"))):
        raise InputError("Each of messages must be an object with a role and a content.")
    role = "system" if item["role"] == "developer" else item["role"]
    content: Any = item.get("content")
    has_parts = isinstance(content, list | tuple)
    message = Message(
        role,
        "" if has_parts or content is None else content,
        thinking=item.get("reasoning_content") or item.get("reasoning") or "",
        tool_calls=calls_from(item.get("tool_calls") or ()),
        tool_call_id=str(item.get("tool_call_id") or ""),
    )
    if not has_parts:
        return message
    return message.with_parts(joined(picture_from(part) if is_picture(part) else _part_text(part) for part in content))


def _written(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.data_url}}


def _part_text(part: object) -> str:
    if isinstance(part, Mapping):
        if (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise InputError(f"A message's content can hold only text and pictures, not a part of type {kind!r}.")
        part = part.get("text", part.get("refusal"))
    if not isinstance(part, str):
        raise InputError('Each part of a message\'s content must be like {"type": "text", "text": "Hello"}.')
    return part
