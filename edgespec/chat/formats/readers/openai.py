"""OpenAI-style messages, and ShareGPT, which differs only in its names."""

from collections.abc import Iterator

from edgespec.chat.formats.readers.turns import ATTACHMENTS, ROLES, Json, Skipped, calls_of, label, text_of, turn_of
from edgespec.chat.messages import Message
from edgespec.chat.openai_form import is_picture, joined, picture_from
from edgespec.errors import InputError
from edgespec.pictures import Picture

_LISTS = ("messages", "conversations", "conversation", "items")  # the last two are LMSYS's and sharegpt.com's


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not lists_turns(value)


def lists_turns(value: Json) -> bool:
    return any(isinstance(value.get(key), list) for key in _LISTS)


def read(value: Json, skipped: Skipped) -> Iterator[Message]:
    yield from turn_of("system", label(value, "system", "systemPrompt"), "", skipped)
    for turn in next(value[key] for key in _LISTS if isinstance(value.get(key), list)):
        if not is_message(turn):
            skipped["unreadable messages"] += 1
            continue
        if illustrated := _with_pictures(turn, skipped):
            yield illustrated
            continue
        content = text_of(turn.get("content", turn.get("value")), skipped) or label(turn, "refusal")
        thinking = label(turn, "reasoning_content", "reasoning", "thinking")
        speaker, calls = turn.get("role", turn.get("from")), turn.get("tool_calls") or turn.get("function_call")
        if speaker in ("function_call", "tool_call"):  # ShareGPT's
            speaker, content, calls = "assistant", "", content
        yield from turn_of(speaker, content, thinking, skipped, calls_of(calls, skipped), label(turn, "tool_call_id"))


def _with_pictures(turn: Json, skipped: Skipped) -> Message | None:
    """The turn, if it holds pictures that can be read."""
    role, content = ROLES.get(str(turn.get("role")).strip().lower()), turn.get("content")
    if role not in ("user", "tool") or not isinstance(content, list):
        return None
    parts: list[str | Picture] = []
    left_out = Skipped()
    for part in content:
        try:
            parts.append(picture_from(part) if is_picture(part) else text_of([part], left_out))
        except InputError:
            left_out[ATTACHMENTS] += 1
    if not any(isinstance(part, Picture) for part in parts):
        return None
    skipped.update(left_out)
    return Message(role, "", tool_call_id=label(turn, "tool_call_id")).with_parts(joined(filter(None, parts)))
