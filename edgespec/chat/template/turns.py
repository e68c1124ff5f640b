"""Messages as the turns that one template accepts."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from edgespec.chat.messages import Message
from edgespec.chat.template.traits import Traits, Turn
from edgespec.chat.tools.formats import python_escaped
from edgespec.session.output.tool_calls import Calls, ToolCall

_NO_QUESTION = Message("user", "Begin.")
_REMINDER = Message("user", "If that is all that you need, answer in plain text, with no call.")
_NO_RESULT = "The tool was not run."


def arranged(messages: Sequence[Message], traits: Traits, *, may_think: bool) -> list[Message]:
    """The messages in roles that the template knows, taking turns, with each call followed by its result."""
    style = traits.tools
    said = [each for each in messages if each.role != "assistant" or each.content.strip() or each.tool_calls]
    if said and said[0].role == "tool":  # some templates look for a user's message that is not a result
        said.insert(0, _NO_QUESTION)
    paired = _pictures_after_results(_paired(_merged(said), several=style.writes_several))
    if may_think and style.variable and not style.writes_results:
        paired = _reminded(paired)
    turns = _merged([_in_known_role(message, traits) for message in paired], into_results=not style.user_may_follow)
    if not turns or (turns[0].role != "user" and traits.needs_user_first):
        turns.insert(0, _NO_QUESTION)
    return turns


def as_turns(messages: Sequence[Message], traits: Traits) -> list[Turn]:
    """The ids of calls are numbered afresh, so that a client's own cannot change the prompt."""
    style, turns, numbers = traits.tools, [], count()
    waiting: list[Turn] = []  # calls, in the order in which their results come
    for message in messages:
        escape = traits.escape_reply if message.role == "assistant" else traits.escape
        is_spaced = traits.spaces_reply and message.role == "assistant"
        turn: Turn = {"role": message.role, "content": escape(message.content).removeprefix(" " if is_spaced else "")}
        if message.images:
            turn["content"] = [
                {"type": "text", "text": escape(part)} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
        if message.tool_calls:
            waiting = [
                {
                    "id": style.format.id.format(name=name, number=next(numbers)),
                    "type": "function",
                    "function": {"name": name, "arguments": _quotable(arguments) if style.needs_escapes else arguments},
                }
                for name, arguments in escaped(calls_of(message.tool_calls), traits.escape)
            ]
            if style.writes_calls:
                turn["tool_calls"] = list(waiting)
        elif message.role == "tool":
            call = waiting.pop(0)
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        has_field = message.thinking or (traits.needs_thinking and message.role == "assistant")
        # Beside a call, gpt-oss's template takes content or thinking but not both.
        if has_field and not (traits.syntax.channels and message.tool_calls and message.content):
            turn[traits.thinking_key] = traits.escape(message.thinking)
        turns.append(turn)
    return turns


def calls_of(calls: Sequence[ToolCall]) -> Calls:
    """Arguments are parsed, so that it does not matter how a client spaces or escapes them."""
    return [(call["function"]["name"], _arguments(call["function"]["arguments"])) for call in calls]


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """A JSON value with each of its strings escaped."""
    if isinstance(value, dict):
        return {escaped(key, escape): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _quotable(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: python_escaped(value) if isinstance(value, str) else value for key, value in arguments.items()}


def _arguments(text: str) -> dict[str, Any]:
    """Another model's call may be malformed, and a template must still be able to write it."""
    try:
        value = json.loads(text.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        value = text
    return value if isinstance(value, dict) else {"input": value}


def _merged(messages: Sequence[Message], *, into_results: bool = False) -> list[Message]:
    """Many templates insist that the roles take turns."""
    merged: list[Message] = []
    for message in messages:
        roles = (merged[-1].role if merged else None, message.role)
        if roles[0] == roles[1] != "tool" or (into_results and roles == ("tool", "user")):
            last = merged.pop()
            parts = [*last.parts, "\n\n" if last.content and message.content else "", *message.parts]
            message = Message(
                last.role,
                "",
                thinking="\n\n".join(filter(None, [last.thinking, message.thinking])),
                tool_calls=last.tool_calls + message.tool_calls,
            ).with_parts(parts)
        merged.append(message)
    return merged


def _paired(messages: list[Message], *, several: bool) -> Iterator[Message]:
    """Most templates match results to calls by their order alone. A result with no call is left as the user's."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if not message.tool_calls:
            yield _as_user(message) if message.role == "tool" else message
            continue
        given = []
        while index < len(messages) and messages[index].role == "tool":
            given.append(messages[index])
            index += 1
        results, others = _in_order(message.tool_calls, given)
        if several or len(results) == 1:
            yield from (message, *results)
        else:
            for number, (call, result) in enumerate(zip(message.tool_calls, results, strict=True)):
                opening = Message("assistant", "") if number else replace(message, tokens=())
                yield from (replace(opening, tool_calls=(call,)), result)
        yield from map(_as_user, others)


def _pictures_after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Few templates look for pictures in a tool's result, so the user shows them."""
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            yield from run
            continue
        results = list(run)
        yield from (replace(result, images=(), image_places=()) for result in results)
        if pictures := tuple(picture for result in results for picture in result.images):
            yield Message("user", "", images=pictures)


def _reminded(messages: Iterable[Message]) -> Iterator[Message]:
    """A model that takes results as the user's words may follow every thought with a call, as SmolLM3 does."""
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        yield from run
        if are_results:
            yield _REMINDER


def _in_order(calls: Sequence[ToolCall], given: list[Message]) -> tuple[list[Message], list[Message]]:
    """A result for each call, and those that are left over. One whose id is no call's takes the first free place."""
    places: list[Message | None] = [None] * len(calls)
    others = []
    for result in given:
        own = (at for at, call in enumerate(calls) if call["id"] == result.tool_call_id and places[at] is None)
        if (place := next(own, None)) is None:
            others.append(result)
        else:
            places[place] = result
    return [found or (others.pop(0) if others else Message("tool", _NO_RESULT)) for found in places], others


def _in_known_role(message: Message, traits: Traits) -> Message:
    known = {"tool": traits.tools.writes_results, "system": traits.keeps_system}
    return message if known.get(message.role, True) else _as_user(message)


def _as_user(message: Message) -> Message:
    text = f"<tool_response>\n{message.content}\n</tool_response>" if message.role == "tool" else message.content
    return Message("user", text, images=message.images)
