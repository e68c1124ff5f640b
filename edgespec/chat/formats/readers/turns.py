"""What the readers have in common: roles, text, calls, thinking and trees of messages."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from edgespec.chat.messages import Message
from edgespec.chat.openai_form import ROLES, call_from, calls_in
from edgespec.session.output.tool_calls import ToolCall

Json = dict[str, Any]
Skipped = Counter[str]  # how many of each kind of thing were left out
MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)

# Thinking that was stored as the model wrote it, or between llama.cpp's former marks.
_THINKING = [
    re.compile(rf"\s*{start}(.*?)(?:{end})(.*)", re.DOTALL)
    for start, end in (
        ("<think>", "</think>"),
        (r"\[THINK\]", r"\[/THINK\]"),
        (r"<\|channel\|>analysis<\|message\|>", r"<\|end\|>"),
        ("<<<reasoning_content_start>>>", r"<<<reasoning_content_end>>>|\Z"),
    )
]
_FINAL_CHANNEL = re.compile(r"\A\s*(?:<\|start\|>assistant)?<\|channel\|>final[^<]*<\|message\|>")
_MOST_LEAVES = 100  # keeps the search for the longest branch linear
TOOLS = "tool calls and results"
ATTACHMENTS = "images and other attachments"


def turn_of(
    speaker: object, content: str, thinking: str, skipped: Skipped, calls: tuple[ToolCall, ...] = (), call_id: str = ""
) -> Iterator[Message]:
    name = str(speaker).strip().lower()
    if name not in ROLES:
        is_tool = name.startswith(("tool", "function", "observation"))
        skipped[TOOLS if is_tool else "messages with an unknown role"] += 1
    elif ROLES[name] == "tool":
        yield Message("tool", content, tool_call_id=call_id)
    elif not (content or thinking or calls):
        skipped["messages with no text"] += ROLES[name] != "system"  # programs write an empty one for none
    elif ROLES[name] != "assistant":
        yield Message(ROLES[name], content)
    else:
        found = None if thinking else next(filter(None, (marks.match(content) for marks in _THINKING)), None)
        if found:
            thinking, content = found[1].strip(), found[2].strip()
        yield Message("assistant", _FINAL_CHANNEL.sub("", content), thinking=thinking, tool_calls=calls)


def text_of(content: Any, skipped: Skipped) -> str:
    """Content is text, nothing, or a list of parts of which some are text."""
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            texts.append(text)
        else:
            skipped[TOOLS if isinstance(part, dict) and "tool" in str(part.get("type")) else ATTACHMENTS] += 1
    return "\n".join(texts)


def calls_of(listed: object, skipped: Skipped) -> tuple[ToolCall, ...]:
    calls = [call_from(call) for call in calls_in(listed)]
    skipped[TOOLS] += calls.count(None)
    return tuple(filter(None, calls))


def parsed(value: object) -> object:
    """Some programs keep JSON inside a string."""
    return json.loads(value) if isinstance(value, str) and value else value


def branch(nodes: dict[Any, Json], leaf: object, skipped: Skipped) -> list[Json]:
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
