"""The conversations of ChatGPT's export."""

import re
from collections.abc import Iterator
from dataclasses import replace

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.turns import ATTACHMENTS, TOOLS, Json, Skipped, branch, text_of, turn_of
from edgespec.chat.messages import Message

# A citation or a widget is wrapped in private-use characters, and the text that it supports is marked with others.
_WIDGET = re.compile("( ?)(\ue200([^\ue200-\ue202]*+)\ue202?([^\ue200\ue201]*)(?:\ue201|\\Z))")
_ENTITY_NAME = re.compile(r'\[\s*"[^"]*",\s*"([^"]*)"')
_OLDER_MARKS = re.compile(
    " ?(?:"
    r"【[\d:]+†[^【】]*】|(?:&#8203;``)?【oaicite:\d+】(?:``&#8203;)?|::?contentReference\[oaicite:\d+\]\{index=\d+\}"
    ")|[\ue200-\ue206]"
)
_DOCUMENT = re.compile(r"^:::writing\{.*\}\n((?s:.*?))(?:\n:::[ \t]*$|\Z)", re.MULTILINE)


def read(value: Json, skipped: Skipped) -> Iterator[Message]:
    """A reply that was continued, or that paused for a tool, is several nodes and becomes one message."""
    turns: list[Message] = []
    was_cut = False
    for turn, is_cut in _turns(value, skipped):
        if turns and turns[-1].role == turn.role == "assistant":
            last = turns.pop()
            content = ("" if was_cut else "\n\n").join(filter(None, [last.content, turn.content]))
            turn = replace(last, content=content, thinking="\n\n".join(filter(None, [last.thinking, turn.thinking])))
        turns.append(turn)
        was_cut = is_cut
    return iter(turns)


def _turns(value: Json, skipped: Skipped) -> Iterator[tuple[Message, bool]]:
    """Each with whether it ended at the limit of tokens."""
    for node in branch(value["mapping"], value.get("current_node"), skipped):
        if not (message := node.get("message")):
            continue
        metadata, content = message.get("metadata") or {}, message.get("content") or {}
        if content.get("content_type") == "user_editable_context":
            skipped["custom instructions"] += 1
        elif not metadata.get("is_visually_hidden_from_conversation"):
            is_cut = (metadata.get("finish_details") or {}).get("type") == "max_tokens"
            yield from ((turn, is_cut) for turn in _turn(message, metadata, content, skipped))


def _turn(message: Json, metadata: Json, content: Json, skipped: Skipped) -> Iterator[Message]:
    role = message["author"]["role"]
    files = metadata.get("attachments") or ()  # pictures are among the parts too, and are counted there
    skipped[ATTACHMENTS] += sum("image/" not in text_in(file, "mime_type", "mimeType") for file in files)
    # Its own tools take code and private formats, which no other model could be shown as calls.
    if (message.get("recipient") or "all") != "all" or role == "tool":
        skipped[TOOLS] += 1
    elif content.get("content_type") == "thoughts":
        thoughts = (text_in(thought, "content", "summary") for thought in content["thoughts"])
        yield from turn_of(role, "", "\n\n".join(filter(None, thoughts)), skipped)
    elif text := text_of(content.get("parts", content.get("text")), skipped):
        text = _without_marks(text, metadata) if role == "assistant" else text
        if metadata.get("is_thinking_preamble_message") or message.get("channel") in ("commentary", "analysis"):
            yield from turn_of(role, "", text, skipped)
        else:
            yield from turn_of(role, text, "", skipped)


def _without_marks(text: str, metadata: Json) -> str:
    """Citations go. A widget that stood for words, such as a name or a link, becomes those words."""
    words = {text_in(each, "matched_text"): text_in(each, "alt") for each in metadata.get("content_references") or ()}

    def plain(found: re.Match[str]) -> str:
        space, widget, kind, rest = found.groups()
        shown = "" if kind.endswith("cite") else words.get(widget) or _words_in(kind, rest)
        return space + shown if shown else ""

    return _DOCUMENT.sub(r"\1", _OLDER_MARKS.sub("", _WIDGET.sub(plain, text)))


def _words_in(kind: str, rest: str) -> str:
    if kind.endswith("entity") and (name := _ENTITY_NAME.match(rest)):
        return name[1]
    return rest.partition("\ue202")[0] if kind in ("url", "link_title") else ""
