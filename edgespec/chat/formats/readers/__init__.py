"""Other programs' conversations. Each format is one module and one line of `FORMATS`.

A reader may raise any of `MALFORMED` at a shape that it does not expect.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from edgespec.chat.formats.readers import chatgpt, claude, jan, llama_cpp, lm_studio, open_webui, openai
from edgespec.chat.formats.readers.threads import Thread, conversation_of
from edgespec.chat.formats.readers.turns import Json, Skipped
from edgespec.chat.messages import Conversation


@dataclass(frozen=True)
class Format:
    """`gather` is for a program that spreads one conversation over several JSON values. It passes on all others."""

    name: str
    recognises: Callable[[Json], bool]
    read: Callable[[Json, Skipped], Thread]
    gather: Callable[[Iterable[Any]], Iterator[Any]] = iter


FORMATS = [
    Format("ChatGPT", chatgpt.recognises, chatgpt.read),
    Format("Claude", claude.recognises, claude.read),
    Format("Open WebUI", open_webui.recognises, open_webui.read),
    Format("Jan", jan.recognises, jan.read, jan.gather),
    Format("LM Studio", lm_studio.recognises, lm_studio.read),
    Format("llama.cpp", llama_cpp.recognises, llama_cpp.read, llama_cpp.gather),
    Format("OpenAI-style or ShareGPT JSON", openai.lists_turns, openai.read),
]


def gathered(values: Iterable[Any]) -> Iterable[Any]:
    """One value for each conversation."""
    for format in FORMATS:
        values = format.gather(values)
    return values


def read_conversation(value: Any, skipped: Skipped) -> Conversation:
    value = {"messages": value} if isinstance(value, list) else value
    format = next((format for format in FORMATS if format.recognises(value)), None)
    if format is None:
        raise ValueError("not a conversation")
    return conversation_of(format.read(value, skipped), skipped)
