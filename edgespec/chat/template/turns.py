"""Stage 1: messages become the turns that one template accepts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from edgespec.chat.messages import Message, joined
from edgespec.chat.template.config import PromptConfig
from edgespec.chat.template.pictures import with_usable_pictures
from edgespec.chat.template.thinking import reply_text
from edgespec.chat.template.traits import Traits
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.output.parser import ReplyParser
from edgespec.session.output.tool_calls import Calls, ToolCall

_NO_QUESTION = Message("user", "Begin.")
_REMINDER = Message("user", "If that is all that you need, answer in plain text, with no call.")
_NO_RESULT = "The tool was not run."


def normalise(config: PromptConfig, messages: Sequence[Message]) -> list[Message]:
    """The messages in roles that the template knows, taking turns, with each call followed by its result."""
    traits, style = config.traits, config.traits.tools
    if not style.writes_calls:
        question = max((index for index, each in enumerate(messages) if each.role == "user"), default=0)
        messages = [_with_calls_in_content(config, each, index > question) for index, each in enumerate(messages)]
    said = [each for each in messages if each.role != "assistant" or each.content.strip() or each.tool_calls]
    if said and said[0].role == "tool":  # some templates look for a user's message that is not a result
        said.insert(0, _NO_QUESTION)
    paired = _paired(config, _merged(said))
    turns = _merged([_in_known_role(message, traits) for message in paired], into_results=not style.user_may_follow)
    if not turns or (turns[0].role != "user" and traits.needs_user_first):
        turns.insert(0, _NO_QUESTION)
    return with_usable_pictures(config.model, turns)


def generated_ids(tokenizer: Tokenizer, reply: Message) -> list[int]:
    """A reply's ids without its end token, or none if they cannot be this tokenizer's."""
    tokens = list(reply.tokens)
    if tokens and tokens[-1] in tokenizer.end_tokens:
        tokens.pop()
    return tokens if tokens and max(tokens) < tokenizer.size else []


def parsed_calls(calls: Sequence[ToolCall]) -> Calls:
    """Arguments are parsed, so that it does not matter how a client spaces or escapes them."""
    return [(call["function"]["name"], _arguments(call["function"]["arguments"])) for call in calls]


def _arguments(text: str) -> dict[str, Any]:
    """Another model's call may be malformed, and a template must still be able to write it."""
    try:
        value = json.loads(text.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        value = text
    return value if isinstance(value, dict) else {"input": value}


def _with_calls_in_content(config: PromptConfig, message: Message, keeps_thinking: bool) -> Message:
    """For a template that does not write calls. They stay as the model wrote them, if that text reads back the same."""
    if not message.tool_calls:
        return message
    calls, thinking = parsed_calls(message.tool_calls), message.thinking if keeps_thinking else ""
    own = config.model.tokenizer.decode(generated_ids(config.model.tokenizer, message))
    parser = ReplyParser(config.syntax)
    read = parser.add(own) + parser.finish(whole=True)
    if (read.text, read.thinking, parsed_calls(read.tool_calls)) == (message.content, thinking, calls):
        return replace(message, content=own, thinking="")
    written = config.traits.tools.format.write(config.traits.escape_json(calls))
    content = "\n".join(filter(None, [message.content, written]))
    content = reply_text(config, thinking, content) if thinking else content
    return replace(message, content=content, thinking="", tokens=())


def _merged(messages: Sequence[Message], *, into_results: bool = False) -> list[Message]:
    """Many templates insist that the roles take turns."""
    merged: list[Message] = []
    for message in messages:
        roles = (merged[-1].role if merged else None, message.role)
        if roles[0] == roles[1] != "tool" or (into_results and roles == ("tool", "user")):
            message = joined(merged.pop(), message)
        merged.append(message)
    return merged


def _paired(config: PromptConfig, messages: list[Message]) -> Iterator[Message]:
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
        if config.traits.tools.writes_several or len(results) == 1:
            yield from (message, *_as_results(config, results))
        else:
            for number, (call, result) in enumerate(zip(message.tool_calls, results, strict=True)):
                opening = Message("assistant", "") if number else replace(message, tokens=())
                yield from (replace(opening, tool_calls=(call,)), *_as_results(config, [result]))
        yield from map(_as_user, others)


def _as_results(config: PromptConfig, results: list[Message]) -> Iterator[Message]:
    """The results of one turn's calls. Few templates look for pictures in a result, so the user shows those."""
    yield from (replace(result, images=(), image_places=()) for result in results)
    # A model that thinks, and takes results as the user's words, may follow every thought with a call, as SmolLM3 does.
    style, may_think = config.traits.tools, config.traits.syntax.thinking and config.think is not False
    if may_think and style.variable and not style.writes_results:
        yield _REMINDER
    if pictures := tuple(picture for result in results for picture in result.images):
        yield Message("user", "", images=pictures)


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
