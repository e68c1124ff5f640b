"""Other programs' conversations. Each format is one function and one line of `FORMATS`.

A reader takes a JSON object and gives its turns. It may raise any of `MALFORMED` at a shape that it does not expect.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from edgespec.chat.messages import Conversation, Message, Tool
from edgespec.chat.openai_form import calls_from, is_picture, joined, picture_from
from edgespec.chat.tools.definitions import definitions
from edgespec.errors import InputError
from edgespec.pictures import Picture
from edgespec.session.output.tool_calls import ToolCall

Json = dict[str, Any]
Skipped = Counter[str]  # how many of each kind of thing were left out
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
# ChatGPT wraps a citation or a widget in private-use characters, and marks the text that it supports with others.
_ENTITY = re.compile('\ue200entity\ue202\\[\\s*"[^"]*",\\s*"([^"]*)"[^\ue200\ue201]*\ue201')
_CITATION = re.compile(" ?(?:\ue200[^\ue200\ue201]*\ue201|【[\\d:]+†[^【】]*】)|[\ue200-\ue206]")
_MOST_LEAVES = 100  # keeps the search for the longest branch linear
_TOOLS = "tool calls and results"
_ATTACHMENTS = "images and other attachments"


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value) and not _lists_turns(value)


def read_conversation(value: Any, skipped: Skipped) -> Conversation:
    value = {"messages": value} if isinstance(value, list) else value
    reader = next((reader for recognises, reader in FORMATS if recognises(value)), None)
    if reader is None:
        raise ValueError("not a conversation")
    messages = list(reader(value, skipped))
    prompts = [_label(value, "system", "systemPrompt")]
    while messages and messages[0].role == "system":
        prompts.append(messages.pop(0).content)
    labels = value.get("conv", value)
    return Conversation(
        messages=tuple(messages),
        system="\n\n".join(dict.fromkeys(filter(None, prompts))) or None,
        title=_label(labels, "title", "name"),
        tools=_tools(value.get("tools"), skipped),
    )


def _tools(listed: object, skipped: Skipped) -> tuple[Tool, ...]:
    try:
        return definitions(_parsed(listed) or ())
    except MALFORMED:
        skipped["unreadable lists of tools"] += 1
        return ()


def _calls(listed: object, skipped: Skipped) -> tuple[ToolCall, ...]:
    try:
        listed = _parsed(listed) or ()
        return calls_from([listed] if isinstance(listed, dict) else listed)
    except MALFORMED:
        skipped[_TOOLS] += 1
        return ()


def _parsed(value: object) -> object:
    """Some programs keep JSON inside a string."""
    return json.loads(value) if isinstance(value, str) and value else value


def _lists_turns(value: Json) -> bool:
    return "messages" in value or "conversations" in value


def _openai(value: Json, skipped: Skipped) -> Iterator[Message]:
    """ShareGPT too, which differs only in its names."""
    for turn in value["messages" if "messages" in value else "conversations"]:
        if not is_message(turn):
            skipped["unreadable messages"] += 1
            continue
        if illustrated := _with_pictures(turn, skipped):
            yield illustrated
            continue
        content = _text(turn.get("content", turn.get("value")), skipped) or _label(turn, "refusal")
        thinking = _label(turn, "reasoning_content", "reasoning", "thinking")
        speaker, calls = turn.get("role", turn.get("from")), turn.get("tool_calls") or turn.get("function_call")
        if speaker in ("function_call", "tool_call"):  # ShareGPT's
            speaker, content, calls = "assistant", "", content
        yield from _turn(speaker, content, thinking, skipped, _calls(calls, skipped), _label(turn, "tool_call_id"))


def _with_pictures(turn: Json, skipped: Skipped) -> Message | None:
    """The turn, if it holds pictures that can be read."""
    role, content = _ROLES.get(str(turn.get("role")).strip().lower()), turn.get("content")
    if role not in ("user", "tool") or not isinstance(content, list):
        return None
    parts: list[str | Picture] = []
    left_out = Skipped()
    for part in content:
        try:
            parts.append(picture_from(part) if is_picture(part) else _text([part], left_out))
        except InputError:
            left_out[_ATTACHMENTS] += 1
    if not any(isinstance(part, Picture) for part in parts):
        return None
    skipped.update(left_out)
    return Message(role, "", tool_call_id=_label(turn, "tool_call_id")).with_parts(joined(filter(None, parts)))


def _chatgpt(value: Json, skipped: Skipped) -> Iterator[Message]:
    thoughts: list[str] = []
    for node in _branch(value["mapping"], value.get("current_node"), skipped):
        message = node.get("message")
        metadata = (message.get("metadata") or {}) if message else {}
        if not message or metadata.get("is_visually_hidden_from_conversation"):
            continue
        content = message.get("content") or {}
        # Its own tools take code and private formats, which no other model could be shown as calls.
        if (message.get("recipient") or "all") != "all" or message["author"]["role"] == "tool":
            skipped[_TOOLS] += 1
        elif content.get("content_type") == "thoughts":
            thoughts += [thought["content"] for thought in content["thoughts"]]
        elif text := _text(content.get("parts", content.get("text")), skipped):
            role = message["author"]["role"]
            text = _CITATION.sub("", _ENTITY.sub(r"\1", text)) if role == "assistant" else text
            if metadata.get("is_thinking_preamble_message") or message.get("channel") in ("commentary", "analysis"):
                thoughts.append(text)
            else:
                yield from _turn(role, text, "\n\n".join(thoughts), skipped)
                thoughts = []


def _lm_studio(value: Json, skipped: Skipped) -> Iterator[Message]:
    for setting in (value.get("perChatPredictionConfig") or {}).get("fields", []):
        if setting["key"] == "llm.prediction.systemPrompt":
            yield from _turn("system", setting["value"], "", skipped)
    for message in value["messages"]:
        versions, selected = message["versions"], str(message.get("currentlySelected")).removesuffix(".0")
        version = next((each for index, each in enumerate(versions) if str(index) == selected), versions[-1])
        skipped["messages on other branches"] += len(versions) - 1
        answer = [_text(version.get("content"), skipped)]
        thoughts: list[str] = []
        for step in version.get("steps", []):
            if step["type"] == "contentBlock":
                is_thought = (step.get("style") or {}).get("type") == "thinking"
                (thoughts if is_thought else answer).append(_text(step["content"], skipped))
        yield from _turn(version["role"], "\n\n".join(filter(None, answer)), "\n\n".join(thoughts), skipped)


def _llama_cpp(value: Json, skipped: Skipped) -> Iterator[Message]:
    nodes = {message["id"]: message for message in value["messages"]}
    linked = any("parent" in message for message in nodes.values())
    for message in _branch(nodes, value["conv"].get("currNode"), skipped) if linked else nodes.values():
        attached = [_label(extra, "content") for extra in message.get("extra") or []]  # text files keep their text
        skipped[_ATTACHMENTS] += attached.count("")
        content = "\n\n".join(filter(None, [*attached, _text(message.get("content"), skipped)]))
        thinking, calls = _label(message, "reasoningContent", "thinking"), _calls(message.get("toolCalls"), skipped)
        yield from _turn(message["role"], content, thinking, skipped, calls, _label(message, "toolCallId"))


FORMATS: list[tuple[Callable[[Json], bool], Callable[[Json, Skipped], Iterator[Message]]]] = [
    (lambda value: "mapping" in value, _chatgpt),
    (lambda value: "conv" in value, _llama_cpp),
    (
        lambda value: any(isinstance(turn, dict) and "versions" in turn for turn in value.get("messages", [])),
        _lm_studio,
    ),
    (_lists_turns, _openai),
]


def _branch(nodes: dict[Any, Json], leaf: object, skipped: Skipped) -> list[Json]:
    """The branch of a tree that ends at `leaf`; if the file does not say which, its longest."""
    parents = {node.get("parent") for node in nodes.values()}
    leaves = [leaf] if leaf in nodes else [key for key in reversed(nodes) if key not in parents] or list(nodes)[-1:]
    path = max((_ancestry(nodes, key) for key in leaves[:_MOST_LEAVES]), key=len, default=[])
    skipped["messages on other branches"] += len(nodes) - len(path)
    return path[::-1]


def _ancestry(nodes: dict[Any, Json], key: object) -> list[Json]:
    """A node and its ancestors. A cycle or a lost parent ends them."""
    path = {}
    while key in nodes and key not in path:
        path[key] = nodes[key]
        key = nodes[key].get("parent")
    return list(path.values())


def _turn(
    speaker: object, content: str, thinking: str, skipped: Skipped, calls: tuple[ToolCall, ...] = (), call_id: str = ""
) -> Iterator[Message]:
    name = str(speaker).strip().lower()
    if name not in _ROLES:
        is_tool = name.startswith(("tool", "function", "observation"))
        skipped[_TOOLS if is_tool else "messages with an unknown role"] += 1
    elif _ROLES[name] == "tool":
        yield Message("tool", content, tool_call_id=call_id)
    elif not (content or thinking or calls):
        skipped["messages with no text"] += _ROLES[name] != "system"  # programs write an empty one for none
    elif _ROLES[name] != "assistant":
        yield Message(_ROLES[name], content)
    elif not thinking and content.startswith("<think>") and "</think>" in content:
        thinking, content = content.removeprefix("<think>").split("</think>", 1)
        yield Message("assistant", content.strip(), thinking=thinking.strip(), tool_calls=calls)
    else:
        yield Message("assistant", content, thinking=thinking, tool_calls=calls)


def _text(content: Any, skipped: Skipped) -> str:
    """Content is text, nothing, or a list of parts of which some are text."""
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            texts.append(text)
        else:
            skipped[_TOOLS if isinstance(part, dict) and "tool" in str(part.get("type")) else _ATTACHMENTS] += 1
    return "\n".join(texts)


def _label(value: Json, *keys: str) -> str:
    return next((value[key] for key in keys if isinstance(value.get(key), str) and value[key]), "")
