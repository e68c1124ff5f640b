"""LM Studio's `.conversation.json` files."""

from collections.abc import Iterator
from itertools import groupby

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers.turns import Json, Skipped, calls_of, text_of, turn_of
from edgespec.chat.messages import Message


def recognises(value: Json) -> bool:
    return any(isinstance(turn, dict) and "versions" in turn for turn in value.get("messages") or ())


def read(value: Json, skipped: Skipped) -> Iterator[Message]:
    own = {each["key"]: each.get("value") for each in (value.get("perChatPredictionConfig") or {}).get("fields", [])}
    yield from turn_of(
        "system", text_in(own, "llm.prediction.systemPrompt") or text_in(value, "systemPrompt"), "", skipped
    )
    for message in value["messages"]:
        versions, selected = message["versions"], str(message.get("currentlySelected")).removesuffix(".0")
        version = next((each for index, each in enumerate(versions) if str(index) == selected), versions[-1])
        skipped["messages on other branches"] += len(versions) - 1
        if version.get("steps"):
            yield from _steps(version, skipped)
        else:
            yield from turn_of(version["role"], text_of(version.get("content"), skipped), "", skipped)


def _steps(version: Json, skipped: Skipped) -> Iterator[Message]:
    """One version holds a whole exchange with tools: each run of results ends a message."""
    parts = [
        (part, (step.get("style") or {}).get("type") == "thinking")
        for step in version["steps"]
        if step["type"] == "contentBlock"
        for part in step["content"]
    ]
    for are_results, run in groupby(parts, lambda pair: _is(pair[0], "toolCallResult")):
        if are_results:
            for part, _ in run:
                yield Message("tool", text_of(part.get("content"), skipped), tool_call_id=_call_id(part))
            continue
        answer: list[str] = []
        thoughts: list[str] = []
        calls = []
        for part, is_thought in run:
            if _is(part, "toolCallRequest"):
                calls.append({"id": _call_id(part), "name": part.get("name"), "arguments": part.get("parameters")})
            else:
                (thoughts if is_thought else answer).append(text_of([part], skipped))
        content, thinking = ("\n\n".join(filter(None, texts)) for texts in (answer, thoughts))
        yield from turn_of(version["role"], content, thinking, skipped, calls_of(calls, skipped))


def _is(part: object, kind: str) -> bool:
    return isinstance(part, dict) and part.get("type") == kind


def _call_id(part: Json) -> str:
    return text_in(part, "toolCallRequestId") or str(part.get("callId", ""))
