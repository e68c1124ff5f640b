"""Other programs' conversations. Each format is one module and one line of `FORMATS`.

A reader takes a JSON object and gives its turns. It may raise any of `MALFORMED` at a shape that it does not expect.
"""

from collections.abc import Callable, Iterator
from typing import Any

from edgespec.chat.content import text_in
from edgespec.chat.formats.readers import chatgpt, llama_cpp, lm_studio, openai
from edgespec.chat.formats.readers.turns import MALFORMED, Json, Skipped, parsed
from edgespec.chat.messages import Conversation, Message, Tool
from edgespec.chat.tools.definitions import definitions

FORMATS: list[tuple[Callable[[Json], bool], Callable[[Json, Skipped], Iterator[Message]]]] = [
    (lambda value: "mapping" in value, chatgpt.read),
    (lambda value: "conv" in value, llama_cpp.read),
    (lm_studio.recognises, lm_studio.read),
    (openai.lists_turns, openai.read),
]


def read_conversation(value: Any, skipped: Skipped) -> Conversation:
    value = {"messages": value} if isinstance(value, list) else value
    reader = next((reader for recognises, reader in FORMATS if recognises(value)), None)
    if reader is None:
        raise ValueError("not a conversation")
    messages = list(reader(value, skipped))
    prompts = []
    while messages and messages[0].role == "system":
        prompts.append(messages.pop(0).content)
    labels = value.get("conv", value)
    return Conversation(
        messages=tuple(messages),
        system="\n\n".join(dict.fromkeys(filter(None, prompts))) or None,
        title=text_in(labels, "title", "name"),
        tools=_tools(value.get("tools"), skipped),
    )


def _tools(listed: object, skipped: Skipped) -> tuple[Tool, ...]:
    try:
        return definitions(parsed(listed) or ())
    except MALFORMED:
        skipped["unreadable lists of tools"] += 1
        return ()
