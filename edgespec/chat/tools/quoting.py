"""Tells a call that a reply only quotes, in code or in quotation marks, from one that it makes."""

import re

_FENCE = re.compile(r"^[ \t]*`{3,}|`{3,}\Z", re.MULTILINE)
_BACKTICKS = re.compile("`+")
_OPENING_QUOTE = re.compile(r"(?:\A|[\s(])([\"'“‘])\Z")
_CLOSING_QUOTES = {"“": "”", "‘": "’"}


def is_quoted(before: str, after: str, *, is_final: bool) -> bool | None:
    """Whether the call between two texts is in a quotation that closes after it. None until more text shows that.

    A quotation that is never closed is a slip, and so is a code block that is the whole reply.
    """
    fences = list(_FENCE.finditer(before))
    if len(fences) % 2:
        _, closing, rest = after.partition("```")
        if closing and (before[: fences[-1].start()].strip() or rest.strip("`").strip()):
            return True
        return False if is_final else None
    line = before[before.rfind("\n") + 1 :]
    if not (mark := _open_mark(line)):
        return False
    rest, line_end, _ = after.partition("\n")
    return True if mark in rest else False if line_end or is_final else None


def _open_mark(line: str) -> str:
    """What would close the inline code or the quotation that a line ends in."""
    opened = ""
    for run in _BACKTICKS.findall(line):
        opened = "" if run == opened else opened or run
    if not opened and (quote := _OPENING_QUOTE.search(line[-2:])):
        return _CLOSING_QUOTES.get(quote[1], quote[1])
    return opened if len(opened) < 3 else ""
