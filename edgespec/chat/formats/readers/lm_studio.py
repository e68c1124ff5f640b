"""LM Studio's `.conversation.json` files."""

from collections.abc import Iterator
from itertools import groupby

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.replies import Call, Result, Step, Thought, reply_of
from edgespec.chat.formats.readers.threads import MOST_BRANCHES, OTHER_BRANCHES, Branch, Thread
from edgespec.chat.formats.readers.turns import Json, Skipped, text_of, turn_of
from edgespec.chat.messages import Message


def recognises(value: Json) -> bool:
    return any(isinstance(turn, dict) and "versions" in turn for turn in value.get("messages") or ())


def read(value: Json, skipped: Skipped) -> Thread:
    """A version that is not selected ends a branch, since nothing says which later messages followed it."""
    own = {each["key"]: each.get("value") for each in (value.get("perChatPredictionConfig") or {}).get("fields", [])}
    current: Branch = []
    others = []
    for message in value["messages"]:
        versions, selected = message["versions"], str(message.get("currentlySelected")).removesuffix(".0")
        version = next((each for index, each in enumerate(versions) if str(index) == selected), versions[-1])
        others += [(len(current), each) for each in versions if each is not version]
        current.append(version)
    skipped[OTHER_BRANCHES] += len(others[:-MOST_BRANCHES])
    return Thread(
        [*([*current[:place], version] for place, version in others[-MOST_BRANCHES:]), current],
        _turns,
        title=text_in(value, "name", "title"),
        system=text_in(own, "llm.prediction.systemPrompt") or text_in(value, "systemPrompt"),
        times=map(value.get, ("createdAt", "userLastMessagedAt", "assistantLastMessagedAt")),
    )


def _turns(branch: Branch, skipped: Skipped) -> Iterator[Message]:
    for version in branch:
        if version.get("steps"):
            blocks = [step for step in version["steps"] if step["type"] == "contentBlock"]
            steps = [step for block in blocks for step in _steps(block, skipped)]
            yield from reply_of(steps, text_in(version.get("senderInfo") or {}, "senderName"), skipped)
        else:
            yield from turn_of(version["role"], text_of(version.get("content"), skipped), "", skipped)


def _steps(block: Json, skipped: Skipped) -> Iterator[Step]:
    """A block's text may be in many parts, which mark the tokens that came from a draft model."""
    for kind, parts in groupby(block["content"], lambda part: isinstance(part, dict) and part.get("type")):
        if kind == "toolCallRequest":
            yield from (Call(_call_id(part), part.get("name"), part.get("parameters")) for part in parts)
        elif kind == "toolCallResult":
            yield from (Result(_call_id(part), part.get("content")) for part in parts)
        elif (text := "".join(text_of([part], skipped) for part in parts)).strip():
            yield Thought(text) if (block.get("style") or {}).get("type") == "thinking" else text


def _call_id(part: Json) -> str:
    return text_in(part, "toolCallRequestId") or str(part.get("callId", ""))
