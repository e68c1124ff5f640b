"""Finding what followed the last tokens when they came before.

Tokens are kept as a string, with a character for each. `rfind` searches that so fast that no index pays.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, takewhile

_KEY_SIZES = (1, 2, 4, 8, 16)
_CANDIDATES = 6  # how many of a key's latest places are compared
_LONGEST_MATCH = 64
_FIRST_PICTURE = 0x100000  # the characters from this one on stand for pictures


@dataclass(frozen=True)
class Copy:
    """What followed the best earlier match of a text's end."""

    key: str  # the end that was searched for
    source: int  # where the copied tokens begin
    tokens: list[int]
    confidence: list[float]  # of each token, given those before it


def as_text(tokens: Sequence[int]) -> str:
    """A picture's rows are negative numbers, made from its digest."""
    try:
        return str(array("I", tokens), "utf-32-le", "surrogatepass")
    except (OverflowError, UnicodeError):
        return "".join([chr(each if 0 <= each < _FIRST_PICTURE else _FIRST_PICTURE + each % 2**16) for each in tokens])


def doubt(matched: int) -> float:
    """The odds against a match of this many tokens going on. The pacer corrects them from experience."""
    return float(6 / matched**1.5)


def best_copy(text: str, most: int) -> Copy | None:
    """Up to `most` tokens, which stop before any picture."""
    key, ends = _earlier_places(text)
    if not ends:
        return None
    matches = [(_match_length(text, end), end) for end in ends]
    matched, source = max(matches)
    following = islice(cycle(text[source : source + most]), most)  # a copy that reaches the present repeats
    tokens = list(takewhile(lambda token: token < _FIRST_PICTURE, map(ord, following)))
    if not tokens:
        return None
    confidence = [1 / (1 + doubt(matched + i)) for i in range(len(tokens))]
    confidence[0] /= 1 + sum(length == matched and text[end] != text[source] for length, end in matches)
    return Copy(key, source, tokens, confidence)


def _earlier_places(text: str) -> tuple[str, list[int]]:
    """The longest key that ends the text and also came earlier, and the ends of its latest earlier places."""
    key, end = "", len(text) - 1
    for size in _KEY_SIZES:  # a key ends no later than a shorter one did, so the text is searched once in all
        if (start := text.rfind(text[-size:], 0, end)) < 0:
            break
        key, end = text[-size:], start + size
    ends = [end] if key else []
    while 0 < len(ends) < _CANDIDATES and (start := text.rfind(key, 0, ends[-1] - 1)) >= 0:
        ends.append(start + len(key))
    return key, ends


def _match_length(text: str, end: int) -> int:
    most = min(end, _LONGEST_MATCH)
    return next((back for back in range(most) if text[end - 1 - back] != text[-1 - back]), most)
