"""Jan's threads. Each is a folder, with its messages in `messages.jsonl` and the rest in `thread.json`."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.replies import Call, Result, Step, Thought, paragraphs, reply_of
from edgespec.chat.formats.readers.threads import Branch, Thread, branches
from edgespec.chat.formats.readers.turns import ATTACHMENTS, Json, Skipped, attached_to, turn_of
from edgespec.chat.messages import Message

_FILE_LIST = re.compile(r"\n\[ATTACHED_FILES\]\n(.*)\n\[/ATTACHED_FILES\]\s*\Z", re.DOTALL)  # one line for each


def gather(values: Iterable[Any]) -> Iterator[Any]:
    """Join a thread to its messages, whose file is read just before its own."""
    held = None
    for value in values:
        if held and _is_thread(value) and held["messages"][0].get("thread_id") in (None, value.get("id")):
            held, value = None, value | held
        if held:
            yield held
        held = value if isinstance(value, dict) and value.keys() == {"messages"} and recognises(value) else None
        if not held:
            yield value
    if held:
        yield held


def recognises(value: Json) -> bool:
    match value:
        case {"messages": [{"object": "thread.message"} | {"content": [{"text": {"value": _}}, *_]}, *_]}:
            return True
    return _is_thread(value)


def read(value: Json, skipped: Skipped) -> Thread:
    listed, assistant = value.get("messages") or [], (value.get("assistants") or [{}])[0]
    nodes = {message.get("id") or index: message for index, message in enumerate(listed)}
    parents = _parents(nodes)
    model = value.get("model") or assistant.get("model")
    return Thread(
        branches(nodes, parents, _on_screen(nodes, parents, _metadata(value).get("activeRootId")), skipped),
        partial(_turns, text_in(model, "id").strip("*") if isinstance(model, dict) else ""),  # "*" is for any
        title=text_in(value, "title"),
        system=text_in(assistant, "instructions"),
        times=[value.get("created"), *(message.get("created_at") or message.get("created") for message in listed)],
    )


def _is_thread(value: object) -> bool:
    return isinstance(value, dict) and value.get("object") == "thread"


def _metadata(value: Json) -> Json:
    return value.get("metadata") or {}


def _parents(nodes: dict[Any, Json]) -> dict[Any, Any]:
    """Messages are linked only once a thread has branched. Some versions left replies unlinked even then."""
    parents: dict[Any, Any] = {}
    unlinked_replies: dict[Any, Any] = {}  # by their question, to which the next question was linked in their place
    last = None
    for key, message in nodes.items():
        parent, is_reply = _metadata(message).get("parentId", last), message.get("role") == "assistant"
        if is_reply and not _metadata(message).get("parentId"):
            parent, unlinked_replies[last] = last, key
        parents[key], last = parent if is_reply else unlinked_replies.get(parent, parent), key
    return parents


def _on_screen(nodes: dict[Any, Json], parents: dict[Any, Any], chosen: object) -> object:
    """The last message on the way from the root through each chosen child, or else each newest."""
    children: dict[Any, list[Any]] = {}
    for key, parent in parents.items():
        children.setdefault(parent, []).append(key)
    key = None
    while versions := children.pop(key, None):
        key = chosen if chosen in versions else versions[-1]
        chosen = _metadata(nodes[key]).get("activeChildId")
    return key


def _turns(model: str, branch: Branch, skipped: Skipped) -> Iterator[Message]:
    for message in branch:
        role, parts, metadata = message.get("role"), message.get("content") or (), _metadata(message)
        if role == "assistant":
            yield from reply_of(_steps(parts, metadata, skipped), model, skipped)
            continue
        typed = paragraphs(map(_text_of, parts))
        texts = [(text_in(file, "name"), file.get("content")) for file in metadata.get("inline_file_contents") or ()]
        if listing := _FILE_LIST.search(f"\n{typed}"):
            typed = typed[: listing.start()].rstrip()
            skipped[ATTACHMENTS] += max(len(listing[1].splitlines()) - len(texts), 0)
        urls = [(part.get("image_url") or {}).get("url") for part in parts if part.get("type") != "text"]
        content, pictures = attached_to(typed, texts, urls, skipped)
        yield from turn_of(role, content, "", skipped, call_id=text_in(message, "tool_call_id"), pictures=pictures)


def _steps(parts: Iterable[Json], metadata: Json, skipped: Skipped) -> Iterator[Step]:
    """Older versions keep a reply's calls beside its text, and the reply to their results in the next message."""
    for part in parts:
        kind = part.get("type")
        if kind == "tool_call":
            call_id = text_in(part, "tool_call_id")
            output = (metadata.get("toolErrors") or {}).get(call_id, part.get("output"))
            yield from _exchange(Call(call_id, part.get("tool_name"), part.get("input")), output)
        elif kind not in ("text", "reasoning"):
            skipped[ATTACHMENTS] += 1
        elif (text := _text_of(part)).strip():
            yield text if kind == "text" else Thought(text)
    for each in metadata.get("tool_calls") or ():
        tool = each.get("tool") or each
        function = tool.get("function") or tool
        call = Call(text_in(tool, "id"), function.get("name"), function.get("arguments", tool.get("args")))
        yield from _exchange(call, each.get("response"))


def _exchange(call: Call, output: object) -> Iterator[Step]:
    yield call
    if output is not None:  # MCP's results wrap their parts
        yield Result(call.id, output.get("content", output) if isinstance(output, dict) else output)


def _text_of(part: Json) -> str:
    return text_in(part["text"], "value") if isinstance(part.get("text"), dict) else text_in(part, "text")
