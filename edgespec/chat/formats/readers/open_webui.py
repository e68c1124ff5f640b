"""The JSON exports of Open WebUI, of one chat or of all."""

import contextlib
import html
import re
from collections.abc import Iterator

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.replies import SOURCES, Call, Result, Step, Thought, document, reply_of
from edgespec.chat.formats.readers.threads import Branch, Thread, branches
from edgespec.chat.formats.readers.turns import (
    ATTACHMENTS,
    MALFORMED,
    TOOLS,
    Json,
    Skipped,
    attached_to,
    parsed,
    text_of,
    turn_of,
)
from edgespec.chat.messages import Message

# Thinking and calls stand in a reply's text as the HTML that folds them.
_DETAILS = re.compile(
    r'<details\s+type="(reasoning|tool_calls|code_interpreter)"((?:\s+[\w-]+="[^"]*")*+)\s*>'
    r"\s*(?:<summary>[^<]*</summary>)?(.*?)(?:</details>|\Z)",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r'\s([\w-]+)="([^"]*)"')
_QUOTE = re.compile(r"^> ?", re.MULTILINE)
_INTERPRETER = "code_interpreter"


def recognises(value: Json) -> bool:
    match value:
        case {"chat": {"history": {"messages": dict()}} | {"messages": list()}} | {"history": {"messages": dict()}}:
            return True
    return False


def read(value: Json, skipped: Skipped) -> Thread:
    """`history` is the tree, and `messages` only a copy of one branch, which may be out of date."""
    chat = value.get("chat") or value
    history = chat.get("history") or {}
    nodes = history.get("messages") or {}
    parents = {key: node.get("parentId") for key, node in nodes.items()}
    return Thread(
        branches(nodes, parents, history.get("currentId"), skipped) if nodes else [chat.get("messages") or []],
        _turns,
        title=text_in(value, "title") or text_in(chat, "title"),
        system=text_in(chat.get("params") or {}, "system") or text_in(chat, "system"),
        times=[value.get("created_at"), *(node.get("timestamp") for node in nodes.values())],
    )


def _turns(branch: Branch, skipped: Skipped) -> Iterator[Message]:
    for number, message in enumerate(branch):
        role, text, files = message.get("role"), text_of(message.get("content"), skipped), message.get("files") or ()
        if role == "assistant":
            skipped[ATTACHMENTS] += len(files)
            skipped[SOURCES] += len(message.get("sources") or message.get("citations") or ())
            steps = _steps(text, message.get("output"), number, skipped)
            if merged := text_in(message.get("merged") or {}, "content"):  # from several models' replies
                steps.append(document("Merged response", merged, None))
            yield from reply_of(steps, text_in(message, "model"), skipped)
            continue
        texts = [(text_in(file, "name"), _text_of(file)) for file in files if file.get("type") != "image"]
        urls = [file.get("url") for file in files if file.get("type") == "image"]
        content, pictures = attached_to(text, texts, urls, skipped)
        yield from turn_of(role, content, "", skipped, pictures=pictures)


def _text_of(file: Json) -> object:
    match file:
        case {"file": {"data": {"content": str(text)}}}:
            return text
    return file.get("content")


def _steps(text: str, output: object, number: int, skipped: Skipped) -> list[Step]:
    """Newer versions list a reply's steps in `output`. Text that says something else is the user's edit."""
    written = list(_in_text(text, number))
    if not (isinstance(output, list) and output):
        return written
    listed = [step for item in output for step in _in_item(item, skipped)]
    if _words(written) in ("", _words(listed)):
        return listed
    has_all = any(not isinstance(step, str) for step in written)
    return written if has_all else [*(step for step in listed if not isinstance(step, str)), *written]


def _words(steps: list[Step]) -> str:
    return "".join(word for step in steps if isinstance(step, str) for word in step.split())


def _in_item(item: Json, skipped: Skipped) -> Iterator[Step]:
    kind, call_id = item.get("type"), text_in(item, "call_id", "id")
    if kind == "message":
        if (text := text_of(item.get("content"), skipped)).strip():
            yield text
    elif kind == "reasoning":
        yield Thought(text_of(item.get("content") or item.get("summary"), skipped))
    elif kind == "function_call":
        yield Call(call_id, item.get("name"), item.get("arguments"))
    elif kind == "function_call_output":
        yield Result(call_id, item.get("output"))
    elif kind == f"open_webui:{_INTERPRETER}":
        yield from (Call(call_id, _INTERPRETER, {"code": item.get("code")}), Result(call_id, item.get("output")))
    else:
        skipped[TOOLS] += 1


def _in_text(text: str, number: int) -> Iterator[Step]:
    end = 0
    for found in _DETAILS.finditer(text):
        if (before := text[end : found.start()]).strip():
            yield before
        kind, body, end = found[1], found[3].strip(), found.end()
        fields = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(found[2])}
        if kind == "reasoning":  # only some versions escape it
            yield Thought(_QUOTE.sub("", html.unescape(body) if body.startswith("&gt;") else body))
            continue
        call_id = fields.get("id") or f"call_{number}_{end}"
        if kind == _INTERPRETER:
            yield Call(call_id, kind, {"code": "\n".join(body.splitlines()[1:-1])})  # between its fences
            result = fields.get("output")
        else:
            yield Call(call_id, fields.get("name"), _decoded(fields.get("arguments", "")))
            result = fields.get("result") or html.unescape(body)
        if result:
            yield Result(call_id, _decoded(result))
    if text[end:].strip():
        yield text[end:]


def _decoded(text: str) -> object:
    """An attribute is JSON, even for what was JSON text already. Plug-ins write plain text too."""
    with contextlib.suppress(*MALFORMED):
        return parsed(text)
    return text
