"""The exports of llama.cpp's web UI."""

import re
from collections.abc import Iterable, Iterator

from edgespec.chat.attachments import Attachment
from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.turns import ATTACHMENTS, Json, Skipped, branch, calls_of, text_of, turn_of
from edgespec.chat.messages import Message
from edgespec.errors import InputError
from edgespec.pictures import Picture
from edgespec.session.output.tool_calls import tool_call

# Before tools had messages of their own, each call and its result stood in the reply's text.
_INLINE_CALL = re.compile(
    r"<<<AGENTIC_TOOL_CALL_START>>>\s*<<<TOOL_NAME:([^<>]*)>>>\s*<<<TOOL_ARGS_START>>>(.*?)"
    r"(?:<<<TOOL_ARGS_END>>>|\Z)(.*?)(?:<<<AGENTIC_TOOL_CALL_END>>>|\Z)",
    re.DOTALL,
)


def read(value: Json, skipped: Skipped) -> Iterator[Message]:
    nodes = {message["id"]: message for message in value["messages"]}
    linked = any("parent" in message for message in nodes.values())
    for message in branch(nodes, value["conv"].get("currNode"), skipped) if linked else nodes.values():
        role, content = message["role"], text_of(message.get("content"), skipped)
        thinking = text_in(message, "reasoningContent", "thinking")
        if role == "assistant" and _INLINE_CALL.search(content):
            yield from _with_inline_calls(content, thinking, message["id"], skipped)
            continue
        files, pictures = _attached(message.get("extra") or (), role in ("user", "tool"), skipped)
        content, call_id = Attachment.join(content, files), text_in(message, "toolCallId")
        if pictures:
            yield Message(role, content, images=pictures, tool_call_id=call_id)
        else:
            yield from turn_of(role, content, thinking, skipped, calls_of(message.get("toolCalls"), skipped), call_id)


def _attached(extras: Iterable[Json], can_show: bool, skipped: Skipped) -> tuple[list[Attachment], tuple[Picture, ...]]:
    """Text files and PDFs keep their text, and pictures their data."""
    files, pictures = [], []
    for extra in extras:
        try:
            if text := text_in(extra, "content"):
                files.append(Attachment(" ".join(text_in(extra, "name").split()) or "text", text))
            else:
                pictures.append(Picture.from_data_url(extra.get("base64Url") if can_show else None))
        except InputError:
            skipped[ATTACHMENTS] += 1
    return files, tuple(pictures)


def _with_inline_calls(content: str, thinking: str, id: object, skipped: Skipped) -> Iterator[Message]:
    end = 0
    for number, found in enumerate(_INLINE_CALL.finditer(content)):
        call = tool_call(f"{id}-{number}", found[1], found[2].strip() or "{}")
        yield from turn_of("assistant", content[end : found.start()].strip(), thinking, skipped, (call,))
        yield Message("tool", found[3].strip(), tool_call_id=call["id"])
        end, thinking = found.end(), ""
    if rest := content[end:].strip():
        yield from turn_of("assistant", rest, "", skipped)
