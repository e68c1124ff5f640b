"""Messages in the shape of OpenAI's chat API, as the server, `--input`, the library and imports all read them.

Anthropic's blocks are read too, since its messages differ in little else, and some clients mix the two.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from edgespec.chat import content
from edgespec.chat.content import OnUnreadable, Part, UnreadableError, as_json, parts_of, text_in
from edgespec.chat.messages import Message, joined
from edgespec.chat.signatures import thinking_in
from edgespec.errors import InputError
from edgespec.notices import notice_once
from edgespec.pictures import Picture, check_count
from edgespec.session.output.tool_calls import ToolCall, tool_call

_SHAREGPT_CALLERS = ("function_call", "tool_call")  # roles whose content is a call
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(_SHAREGPT_CALLERS, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_ARGUMENT_FIELDS = ("arguments", "input", "args", "parameters")  # the last two are LangChain's and Llama's
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking", "reasoning_text")
_THINKING_LISTS = ("thinking_blocks", "reasoning_details")  # LiteLLM's and OpenRouter's
_THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")


def messages_from(listed: object, name: str = "messages") -> list[Message]:
    """A request's messages. `name` is the field that holds them, for errors.

    A client sends its history again at every turn, so a refusal of any of it would end the conversation for good. Only
    the message that is being answered is refused for what cannot be read. In any other, a line takes its place.
    """
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError(f"{name} must be a list that is not empty.")
    question = _question_in(listed)
    messages: list[Message] = []
    for index, item in enumerate(listed):
        place = f"{name}[{index}]"
        if item is None:
            continue
        if isinstance(item, Message):
            messages.append(item)
        elif index == question:
            _check_question(item, place)
            messages += messages_in(item, place, content.refuse)
        else:
            for message in messages_in(_in_known_role(item), place, content.leave_out):
                _append(messages, message)
    return messages


def messages_in(item: Mapping[str, Any], place: str, on_unreadable: OnUnreadable) -> list[Message]:
    """What one message of a known role holds: each tool's result among its blocks is a message of its own."""
    speaker, blocks = speaker_of(item), _blocks(item)
    role, listed_calls = ROLES[speaker], item.get("tool_calls") or item.get("function_call")
    if speaker in _SHAREGPT_CALLERS:
        listed_calls, blocks = blocks, []
    turn = _MessageBuilder(role, on_unreadable, text_in(item, "tool_call_id"))
    messages = []
    for index, block in enumerate(blocks):
        if not _is_result(block):
            turn.add(block, f"{place}.content[{index}]")
            continue
        if role == "assistant":  # a tool that ran in mid-reply. A user's words come after all the results
            messages.append(turn.message())
            turn = _MessageBuilder(role, on_unreadable)
        result = _MessageBuilder("tool", on_unreadable, text_in(block, "tool_use_id"))
        result.add(["Error:" if block.get("is_error") else "", block.get("content")], f"{place}.content[{index}]")
        messages.append(result.message())
    for call in calls_in(listed_calls):
        turn.add_call(call, f"{place}.tool_calls")
    turn.thinking = turn.thinking or _thinking_beside(item)
    turn.parts = turn.parts or [text_in(item, "refusal")]
    last = turn.message()
    return messages if messages and last == Message(role, "") else [*messages, last]


def speaker_of(item: object) -> str:
    """A message's role as it is spelled, to look up in `ROLES`."""
    if isinstance(item, Message):
        return item.role
    return text_in(item, "role", "from").strip().lower() if isinstance(item, Mapping) else ""


def calls_in(listed: object) -> Sequence[object]:
    """Programs give a list of calls, one call, or either as JSON text."""
    if isinstance(listed, list | tuple):
        return [call for each in listed for call in calls_in(each)]
    if isinstance(listed, str):
        with contextlib.suppress(ValueError, RecursionError):
            return calls_in(json.loads(listed))
    return [listed] if listed else []


def call_from(call: object) -> ToolCall | None:
    """None if it names no tool. Arguments may be JSON text or an object, and a custom tool's text is its `input`."""
    if not isinstance(call, Mapping):
        return None
    match call:
        case {"custom": {"name": name, "input": text}}:
            arguments = {"input": text}
        case {"function": {"name": name} as function} | ({"name": name} as function):
            arguments = next(filter(None, map(function.get, _ARGUMENT_FIELDS)), {})
        case _:
            return None
    if not (isinstance(name, str) and name):
        return None
    return tool_call(str(call.get("id") or ""), name, arguments if isinstance(arguments, str) else as_json(arguments))


def message_to_openai(message: Message) -> dict[str, Any]:
    """What `messages_in` reads back as the same message."""
    extras = {
        "reasoning_content": message.thinking,
        "tool_calls": list(message.tool_calls),
        "tool_call_id": message.tool_call_id,
    }
    parts = [_written(part) for part in message.parts] if message.images else message.content
    return {"role": message.role, "content": parts} | {key: it for key, it in extras.items() if it}


class _MessageBuilder:
    """One message, while its blocks are read."""

    def __init__(self, role: str, on_unreadable: OnUnreadable, call_id: str = "") -> None:
        self._role, self._on_unreadable, self._call_id = role, on_unreadable, call_id
        self._calls: list[ToolCall] = []
        self.parts: list[Part] = []
        self.thinking = ""

    def add(self, block: Any, place: str) -> None:
        """Take in thinking, a call or content."""
        if self._role != "tool" and isinstance(block, Mapping) and not (_type_of(block) or block.get("image_url")):
            block = {**block, "type": "text"}  # only a tool's result may be an object of any shape
        if _type_of(block) in _THINKING_TYPES:
            self.thinking += _thinking_in(block)
        elif _type_of(block).endswith("tool_use"):
            self.add_call(block, place)
        else:
            for part in parts_of(block, place, self._on_unreadable):
                if isinstance(part, Picture) and self._role not in ("user", "tool"):
                    self._leave_out(content.PICTURE, "Only the user and tools show pictures.", place)
                else:
                    self.parts.append(part)

    def add_call(self, given: object, place: str) -> None:
        """Take in a call, in any spelling that `call_from` reads."""
        if (call := call_from(given)) is None:
            self._leave_out(content.CALL, "It names no tool.", place)
        elif self._role != "assistant":
            self._leave_out(content.CALL, "Only the assistant calls tools.", place)
        else:
            self._calls.append(call)

    def message(self) -> Message:
        """All that was taken in."""
        thinking = self.thinking if self._role == "assistant" else ""
        empty = Message(self._role, "", thinking=thinking, tool_calls=tuple(self._calls), tool_call_id=self._call_id)
        return empty.with_parts(_with_line_breaks(filter(None, self.parts)))

    def _leave_out(self, what: str, cause: str, place: str) -> None:
        self.parts.append(self._on_unreadable(UnreadableError(what, cause, place)))


def _question_in(listed: Sequence[object]) -> int | None:
    """The place of the user's message that is to be answered. None if the reply is to go on from a tool's result."""
    roles = {
        index: "tool" if any(map(_is_result, _blocks(item))) else ROLES.get(speaker_of(item), "user")
        for index, item in enumerate(listed)
        if item is not None
    }
    places = [index for index, role in roles.items() if role != "system"]
    if places and roles[places[-1]] == "assistant":  # the start of the reply
        places.pop()
    # Agents send the pictures and files that a tool has read in messages of the user's, right after its result.
    before = next((roles[index] for index in reversed(places) if roles[index] != "user"), None)
    return places[-1] if places and roles[places[-1]] == "user" and before != "tool" else None


def _check_question(item: object, place: str) -> None:
    if speaker_of(item) not in ROLES:
        raise UnreadableError("a message", "It must be system, developer, user, assistant or tool.", f"{place}.role")
    check_count(sum(_type_of(block) in content.PICTURE_TYPES for block in _blocks(item)))  # before reading them


def _in_known_role(item: Any) -> Mapping[str, Any]:
    if (speaker := speaker_of(item)) in ROLES:
        return item
    notice_once("A request holds a message whose role is not known, which is read as the user's.")
    return {"role": "user", "content": [speaker and f"{speaker}:", *_blocks(item)]}


def _append(messages: list[Message], message: Message) -> None:
    """Clients may split one reply into its thinking, its text and its calls, which a template needs together.

    They may also put other messages among those, or among the results of the calls. Such messages then follow them.
    """
    replies = (place for place in reversed(range(len(messages))) if messages[place].role == "assistant")
    place = next(replies, None) if message.role in ("assistant", "tool") else None
    if place is None:
        messages.append(message)
        return
    reply, later = messages[place], messages[place + 1 :]
    if message.role == "assistant" and _is_unfinished(reply, later):
        messages[place] = joined(reply, message)
    elif message.role == "tool" and any(call["id"] == message.tool_call_id for call in reply.tool_calls):
        results = list(takewhile(lambda each: each.role == "tool", later))
        messages.insert(place + 1 + len(results), message)
    else:
        messages.append(message)


def _is_unfinished(reply: Message, later: Sequence[Message]) -> bool:
    """Whether the assistant's next message is more of this reply."""
    is_only_thought = not (reply.content or reply.tool_calls)
    return not reply.tokens and all(is_only_thought and each.role == "system" for each in later)


def _blocks(item: object) -> Sequence[Any]:
    given = item.get("content", item.get("value")) if isinstance(item, Mapping) else item
    return given if isinstance(given, list | tuple) else [given]


def _type_of(block: object) -> str:
    return text_in(block, "type") if isinstance(block, Mapping) else ""


def _is_result(block: object) -> bool:
    return _type_of(block).endswith("tool_result")


def _thinking_beside(item: Mapping[str, Any]) -> str:
    listed: list[Any] = next((item[key] for key in _THINKING_LISTS if isinstance(item.get(key), list)), [])
    return text_in(item, *_THINKING_FIELDS) or "".join(map(_thinking_in, listed))


def _thinking_in(block: object) -> str:
    fields = block if isinstance(block, Mapping) else {}
    signed = thinking_in(text_in(fields, "signature", "encrypted_content"))
    thinking = signed or text_in(fields, *_THINKING_FIELDS, "text", "summary")
    if not thinking:
        notice_once("A conversation holds thinking that only another server can read, which is left out.")
    return thinking


def _with_line_breaks(parts: Iterable[Part]) -> Iterator[Part]:
    """With a line break between two parts of text."""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        yield from ["\n".join(map(str, alike))] if is_text else alike


def _written(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.data_url}}
