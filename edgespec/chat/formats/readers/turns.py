"""What the readers have in common: roles, text, calls, thinking and attachments."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from edgespec.chat.attachments import Attachment
from edgespec.chat.documents.text_files import one_line
from edgespec.chat.messages import Message
from edgespec.chat.openai_form import ROLES, call_from, calls_in
from edgespec.errors import InputError
from edgespec.pictures import Picture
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
TOOLS = "tool calls and results"
ATTACHMENTS = "images and other attachments"
EDITS = "changes to canvases and artifacts that could not be followed"


def turn_of(
    speaker: object,
    content: str,
    thinking: str,
    skipped: Skipped,
    calls: tuple[ToolCall, ...] = (),
    call_id: str = "",
    *,
    pictures: tuple[Picture, ...] = (),
    model: str = "",
) -> Iterator[Message]:
    """The message, unless it is empty or its role is unknown. Only a user or a tool may have `pictures`."""
    name = str(speaker).strip().lower()
    if name not in ROLES:
        is_tool = name.startswith(("tool", "function", "observation"))
        skipped[TOOLS if is_tool else "messages with an unknown role"] += 1
    elif ROLES[name] == "tool":
        yield Message("tool", content, images=pictures, tool_call_id=call_id)
    elif not (content or thinking or calls or pictures):
        skipped["messages with no text"] += ROLES[name] != "system"  # programs write an empty one for none
    elif ROLES[name] != "assistant":
        yield Message(ROLES[name], content, images=pictures)
    else:
        found = None if thinking else next(filter(None, (marks.match(content) for marks in _THINKING)), None)
        if found:
            thinking, content = found[1].strip(), found[2].strip()
        content = _FINAL_CHANNEL.sub("", content)
        yield Message("assistant", content, thinking=thinking, tool_calls=calls, model=one_line(model))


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


def parsed(value: object) -> Any:
    """Some programs keep JSON inside a string."""
    return json.loads(value) if isinstance(value, str) and value else value


def attached_to(
    typed: str, texts: Iterable[tuple[str, object]], urls: Iterable[object], skipped: Skipped
) -> tuple[str, tuple[Picture, ...]]:
    """A message's content and pictures, given each file's name and text and each picture's URL. Nothing is fetched."""
    files, pictures = [], []
    for name, text in texts:
        if isinstance(text, str) and text:
            files.append(Attachment(one_line(name) or "text", text))
        else:
            skipped[ATTACHMENTS] += 1
    for url in urls:
        try:
            pictures.append(Picture.from_data_url(url))
        except InputError:
            skipped[ATTACHMENTS] += 1
    return Attachment.join(typed, files), tuple(pictures)
