"""From tokens to the text that may be shown: whole characters, and no part of a stop string."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

_BROKEN = "\ufffd"
_LONGEST_BROKEN_RUN = 32  # tokens; past this the bytes are taken to be invalid rather than unfinished


class Characters:
    """Decodes token by token. Each is decoded after the one before, since a tokenizer may trim a leading space."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window = _lead_in(decode, before)
        self._fresh = len(self._window)  # where the tokens not yet decoded whole begin
        self._sent = len(decode(self._window).rstrip(_BROKEN))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_BROKEN) and len(self._window) - self._fresh < _LONGEST_BROKEN_RUN:
            new = text.rstrip(_BROKEN)[self._sent :]
            self._sent += len(new)
            return new
        new = text[self._sent :]
        self._window = self._window[self._fresh :]
        self._fresh, self._sent = len(self._window), len(self._decode(self._window))
        return new

    def rest(self) -> str:
        """The bytes that never became a character."""
        return self._decode(self._window)[self._sent :]

    def fork(self) -> "Characters":
        fork = copy.copy(self)
        fork._window = self._window.copy()
        return fork


def _lead_in(decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> list[int]:
    """The last few tokens, from the start of a character. A run of byte tokens that begins inside one is all lost."""
    tails = [list(before[-count:]) for count in range(4, 8)]
    return next((tail for tail in tails if not decode(tail).startswith(_BROKEN)), [])


class Stops:
    """Holds back text for as long as it may be the start of a stop string. `copy.copy` forks it."""

    def __init__(self, strings: Sequence[str], before: str = "") -> None:
        """`before` has been shown already, but a stop string may still begin in it."""
        self._strings = sorted(strings)
        self._open = before[certain_length(before, strings) :]
        self._shown = len(self._open)  # how much of that
        self.found: str | None = None

    @property
    def held(self) -> str:
        return self._open[self._shown :]

    def add(self, text: str) -> str:
        text, shown, old = self._open + text, self._shown, len(self._open)
        starts = [(at, stop) for stop in self._strings if (at := text.find(stop, max(0, old + 1 - len(stop)))) >= 0]
        end, self.found = min(starts) if starts else (certain_length(text, self._strings), None)
        self._open, self._shown = text[end:], max(0, shown - end)
        return text[shown:end]


def certain_length(text: str, marks: Iterable[str]) -> int:
    """The length of the text without its longest end that is the beginning of a mark."""
    marks = sorted(marks)
    for start in range(max(0, len(text) + 1 - max(map(len, marks), default=0)), len(text)):
        following = bisect_right(marks, end := text[start:])  # the marks that begin so sort just after it
        if following < len(marks) and marks[following].startswith(end):
            return start
    return len(text)
