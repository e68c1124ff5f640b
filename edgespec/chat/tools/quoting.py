"""Tells a call that a reply only quotes, in code or in quotation marks, from one that it makes."""

import re
from collections.abc import Callable

_FENCE = re.compile(r"^(?P<lead>.*?)(?<!`)(?P<fence>`{3,})(?P<info>[^`\n]*)$", re.MULTILINE)
_LANGUAGE = re.compile(r"\w[\w+#-]*")
_BACKTICKS = re.compile("`+")
_OPENING_QUOTE = re.compile(r"(?:\A|[\s(])([\"'“‘])\Z")
_CLOSING_QUOTES = {"“": "”", "‘": "’"}


def is_quoted(before: str, after: Callable[[], str], *, is_final: bool) -> bool | None:
    """Whether the call between two texts is in a quotation that closes after it. None until more text shows that.

    A quotation that is never closed is a slip, and so is a code block that is the whole reply. `after` gives the
    second text, which takes work and is seldom needed.
    """
    if block := _open_block(before):
        _, closing, rest = after().partition("```")
        if closing and (before[: block.start("fence")].strip() or rest.strip("`").strip()):
            return True
        return False if is_final else None
    line = before[before.rfind("\n") + 1 :]
    if not (mark := _open_mark(line)):
        return False
    rest, line_end, _ = after().partition("\n")
    return True if mark in rest else False if line_end or is_final else None


def _open_block(text: str) -> re.Match[str] | None:
    """The fence of the code block that a text ends in, which may hold other blocks.

    Models also put a fence at the end of a line: after a sentence, a list's marker or the last of the code.
    """
    opened: list[re.Match[str]] = []
    for found in _FENCE.finditer(text):
        lead, fence, info = found["lead"], found["fence"], found["info"].rstrip()
        names_language = bool(_LANGUAGE.fullmatch(info))
        if fence in lead or (lead.strip() and info and not names_language):
            continue
        if not opened or (names_language and fence == opened[-1]["fence"] and not lead.strip()):
            opened.append(found)
        elif not names_language and len(fence) >= len(opened[-1]["fence"]):
            opened.pop()
    return opened[0] if opened else None


def _open_mark(line: str) -> str:
    """What would close the inline code or the quotation that a line ends in."""
    opened = ""
    for run in _BACKTICKS.findall(line):
        opened = "" if run == opened else opened or run
    if not opened and (quote := _OPENING_QUOTE.search(line[-2:])):
        return _CLOSING_QUOTES.get(quote[1], quote[1])
    return opened if len(opened) < 3 else ""
