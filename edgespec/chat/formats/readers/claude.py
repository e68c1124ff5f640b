"""The conversations of Claude's export."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.replies import SOURCES, Call, Result, Step, Thought, document, paragraphs, reply_of
from edgespec.chat.formats.readers.threads import Branch, Thread, branches
from edgespec.chat.formats.readers.turns import ATTACHMENTS, EDITS, TOOLS, Json, Skipped, attached_to, turn_of
from edgespec.chat.messages import Message

# Before they were a tool, artifacts stood in the text, each after a thought about it.
_TAGGED = re.compile(r"<ant(Artifact|Thinking)\b([^<>]*)>(.*?)(?:</ant\1>|\Z)", re.DOTALL)
_ATTRIBUTE = re.compile(r'\b(\w+)="([^"]*)"')
_LOST_BLOCK = re.compile(r"(?:```\n)?This block is not supported on your current device yet\.(?:\n```)?")
_LANGUAGES = {  # by an artifact's type
    "text/markdown": None,
    "text/plain": None,
    "text/html": "html",
    "image/svg+xml": "svg",
    "application/vnd.ant.react": "jsx",
    "application/vnd.ant.mermaid": "mermaid",
}


@dataclass(frozen=True)
class _Artifact:
    title: str = ""
    text: str = ""
    language: str | None = None

    def changed_by(self, fields: Json, text: str) -> "_Artifact":
        """A rewrite repeats only what it changes."""
        language = text_in(fields, "language") or _LANGUAGES.get(text_in(fields, "type"), "")
        return _Artifact(
            text_in(fields, "title") or self.title, text, language if fields.get("type") else self.language
        )

    def __str__(self) -> str:
        return document(self.title, self.text, self.language)


def recognises(value: Json) -> bool:
    return isinstance(value.get("chat_messages"), list)


def read(value: Json, skipped: Skipped) -> Thread:
    """An export does not say which branch was on screen, so it is the newest. Older ones have no parents."""
    listed = value["chat_messages"]
    nodes = {message.get("uuid") or index: message for index, message in enumerate(listed)}
    keys = list(nodes)
    parents = {
        key: nodes[key].get("parent_message_uuid") or last for last, key in zip([None, *keys], keys, strict=False)
    }
    newest = max(reversed(keys), key=lambda key: text_in(nodes[key], "created_at"), default=None)
    return Thread(
        branches(nodes, parents, value.get("current_leaf_message_uuid") or newest, skipped),
        partial(_turns, text_in(value, "model") or "Claude"),
        title=text_in(value, "name"),
        times=[value.get("created_at"), *(message.get("created_at") for message in listed)],
    )


def _turns(model: str, branch: Branch, skipped: Skipped) -> Iterator[Message]:
    artifacts: dict[str, _Artifact] = {}
    for number, message in enumerate(branch):
        blocks = _blocks(message)
        if message["sender"] == "assistant":
            yield from reply_of(_steps(blocks, artifacts, number, skipped), model, skipped)
            continue
        texts = [
            (text_in(each, "file_name"), each.get("extracted_content")) for each in message.get("attachments") or ()
        ]
        names = {name for name, _ in texts}
        skipped[ATTACHMENTS] += sum(text_in(file, "file_name") not in names for file in message.get("files") or ())
        typed = paragraphs(text_in(block, "text") for block in blocks) or text_in(message, "text")
        content, _ = attached_to(typed, texts, (), skipped)
        yield from turn_of(message["sender"], content, "", skipped)


def _blocks(message: Json) -> list[Json]:
    """`text` repeats the blocks, or is all that an older message has."""
    blocks = [block for block in message.get("content") or () if block.get("type") != "text" or block.get("text")]
    return blocks or [{"type": "text", "text": message.get("text")}]


def _steps(blocks: list[Json], artifacts: dict[str, _Artifact], number: int, skipped: Skipped) -> list[Step]:
    """An artifact is shown once in a reply, as its last change there left it. Older calls have no ids."""
    steps: dict[object, Step] = {}
    unanswered: list[str] = []
    for index, block in enumerate(blocks):
        kind, is_artifact = block.get("type"), block.get("name") == "artifacts"
        if kind == "tool_use" and is_artifact:
            if (key := _change(artifacts, block.get("input") or {}, skipped)) is not None:
                steps.pop(key, None)
                steps[key] = str(artifacts[key])
        elif kind == "tool_use":
            unanswered.append(text_in(block, "id") or f"call_{number}_{index}")
            steps[index] = Call(unanswered[-1], block.get("name"), block.get("input"))
        elif kind == "tool_result" and not is_artifact:
            call_id = text_in(block, "tool_use_id") or next(iter(unanswered), "")
            unanswered = [each for each in unanswered if each != call_id]
            steps[index] = Result(call_id, _found(block))
        elif kind == "thinking":
            steps[index] = Thought(text_in(block, "thinking") or _summary(block))
        elif kind in ("text", "voice_note"):
            skipped[SOURCES] += len(block.get("citations") or ())
            steps |= {(index, at): step for at, step in enumerate(_in_text(text_in(block, "text"), skipped))}
        elif kind not in ("tool_result", "token_budget"):
            skipped[ATTACHMENTS] += 1
    return [step for step in steps.values() if not isinstance(step, str) or step.strip()]


def _summary(thinking: Json) -> str:
    return paragraphs(text_in(each, "summary") for each in thinking.get("summaries") or ())


def _change(artifacts: dict[str, _Artifact], fields: Json, skipped: Skipped) -> str | None:
    """Create, rewrite or update an artifact, and return its id."""
    key, old = text_in(fields, "id"), text_in(fields, "old_str")
    before = artifacts.get(key, _Artifact())
    if fields.get("command") == "update" and old and old in before.text:
        artifacts[key] = replace(before, text=before.text.replace(old, text_in(fields, "new_str"), 1))
    elif text := text_in(fields, "content"):
        artifacts[key] = before.changed_by(fields, text)
    else:
        skipped[EDITS] += 1
        return None
    return key


def _found(result: Json) -> object:
    """A page that a search found may have only a title and an address."""
    if not isinstance(parts := result.get("content"), list):
        return parts
    texts = ("\n".join(filter(None, (text_in(part, key) for key in ("title", "url", "text")))) for part in parts)
    return [part | {"text": text} if text else part for part, text in zip(parts, texts, strict=True)]


def _in_text(text: str, skipped: Skipped) -> Iterator[Step]:
    text, lost = _LOST_BLOCK.subn("", text.removeprefix(" "))  # an export puts a space before a reply
    skipped[TOOLS] += lost
    end = 0
    for found in _TAGGED.finditer(text):
        yield text[end : found.start()]
        fields = dict(_ATTRIBUTE.findall(found[2]))
        yield Thought(found[3]) if found[1] == "Thinking" else str(_Artifact().changed_by(fields, found[3].strip("\n")))
        end = found.end()
    yield text[end:]
