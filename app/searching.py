"""Where a search's words stand in a text. Like the library, it ignores letter case and accents."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from edgespec import Conversation, Message

_ACCENTS = re.compile("[\u0300-\u036f]")
_MOST = 500  # matches in one text
_LONGEST = 100_000  # characters. A longer text would stall the window, so it is not searched here


class Phrase(str):
    """A query whose words must stand together."""


class Occurrence(NamedTuple):
    message: int  # its index
    following: int  # how many more that message has


def first_match(messages: Sequence[Message], query: str) -> int | None:
    """The index of the first message with the longest word that any has."""
    texts = [_text_of(message) for message in messages] if query else []
    return next((index for word in _words(query) for index, text in enumerate(texts) if word in text), None)


def occurrences(messages: Sequence[Message], phrase: Phrase) -> list[Occurrence]:
    counts = [min(_text_of(message).count(word), _MOST) for word in _words(phrase) for message in messages]
    return [Occurrence(index, after) for index, count in enumerate(counts) for after in reversed(range(count))]


def has_unsearched(messages: Sequence[Message]) -> bool:
    texts = (text for message in messages for text in (message.typed, *(file.text for file in message.files)))
    return any(len(text) > _LONGEST for text in texts)


def version_with(query: str, current: Conversation, earlier: Sequence[Conversation]) -> Conversation | None:
    """The first of the earlier versions with the most of a search's words, if that is more than the chat has now."""

    def count(chat: Conversation) -> int:
        texts = [fold(chat.title), *map(text_of, chat.messages)]
        return sum(any(word in text for text in texts) for word in _words(query))

    text_of = cache(_text_of)  # the versions share most of their messages
    best = max((current, *earlier), key=count)
    return None if best is current else best


def matches(text: str, query: str) -> list[tuple[int, int]]:
    """The start and end of each, in Qt's positions, which count UTF-16 units."""
    if not (words := _words(query)) or len(text) > _LONGEST:
        return []
    pattern = re.compile("|".join(map(re.escape, words)))
    if text.isascii():
        return [match.span() for match in islice(pattern.finditer(text.lower()), _MOST)]
    folded, starts, ends, position = [], [], [], 0
    for character in text:
        piece, width = _fold_character(character), 1 + (character > "\uffff")
        folded.append(piece)
        starts += [position] * len(piece)
        ends += [position + width] * len(piece)
        position += width
    found = islice(pattern.finditer("".join(folded)), _MOST)
    return [(starts[match.start()], ends[match.end() - 1]) for match in found]


def first_place(text: str, query: str) -> int | None:
    """The index at which the text first has the longest word that it has."""
    folded = fold(text) if len(text) <= _LONGEST else ""
    found = next((matches(text, Phrase(word)) for word in _words(query) if word in folded), None)
    return len(text.encode("utf-16-le", "replace")[: 2 * found[0][0]].decode("utf-16-le")) if found else None


def fold(text: str) -> str:
    return text.lower() if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())


def _text_of(message: Message) -> str:
    calls = [call["function"]["arguments"] for call in message.tool_calls]
    texts = *(file.text for file in message.files), message.typed, *calls
    return fold("\n".join(text for text in texts if len(text) <= _LONGEST))


def _words(query: str) -> list[str]:
    words = fold(query).split()
    return [" ".join(words)] if words and isinstance(query, Phrase) else sorted(words, key=len, reverse=True)


_fold_character = cache(fold)
