"""Splits a reply into thinking, text and tool calls as it streams. However it is cut up, the result is the same."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from edgespec.session.output.text import overlap
from edgespec.session.output.tool_calls import ToolCall, tool_call

# In a reply made of channels, each message has a header that says whom it is for.
HEADER_END = "<|message|>"
_HEADER_STARTS = ("<|channel|>", "<|start|>", "<|constrain|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|eom|>", "<|call|>", "<|return|>")
_FOR_ITSELF = re.compile(r"<\|channel\|>\s*analysis|to=self\b")
_FOR_A_TOOL = "to=functions."

Calls = list[tuple[str, dict[str, Any]]]  # names and arguments


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    opening: str  # empty if the header of a channel opens a call
    closing: str  # empty if calls run to the end of the reply
    read: Callable[[str], Calls]  # from the text between those two; no calls if it is malformed
    leading: bool = False  # the opening is ordinary text, so it counts only at the start of the answer
    several: bool = True


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """How a model lays out a reply. The default is all text."""

    thinking: tuple[str, str] | None = None  # the marks that open and close it
    silent: tuple[str, ...] = ()  # marks that only wrap the answer
    channels: bool = False
    calls: CallSyntax | None = None


@dataclass
class Parsed:
    """What some more of a reply has made certain."""

    text: str = ""
    thinking: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __add__(self, later: "Parsed") -> "Parsed":
        return Parsed(self.text + later.text, self.thinking + later.thinking, self.tool_calls + later.tool_calls)


class _State(Enum):
    START = auto()  # of the reply, or of what follows its thinking
    HEADER = auto()
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


class ReplyParser:
    """Its fields are all immutable, so `copy.copy` forks it."""

    def __init__(self, syntax: Syntax | None = None, *, opened: bool = False, salt: str = "") -> None:
        """With `opened`, the prompt ends inside a block of thinking. The ids of calls are drawn from `salt`."""
        self._syntax, self._salt = syntax or Syntax(), salt
        self._state = _State.THINKING if opened else _State.START
        self._held = ""
        self._after_mark = opened  # line ends after a mark are dropped
        self._blank = ""  # blank space that is shown only if more text follows
        self._has_text = self._has_thinking = False
        self._searched = 0  # how much of a held call has no closing that ends it
        self.calls = 0

    @property
    def is_thinking(self) -> bool:
        return self._state is _State.THINKING

    @property
    def done(self) -> bool:
        """Whether the reply has made the one call that it may."""
        return self.calls > 0 and self._syntax.calls is not None and not self._syntax.calls.several

    def add(self, text: str) -> Parsed:
        parsed = Parsed()
        self._held += text
        self._drain(parsed)
        return parsed

    def resume(self, text: str) -> Parsed:
        """Take the start of a reply that is being continued, of which all the blank space has been shown."""
        parsed = self.add(text)
        if not self.calls:
            parsed.text, self._blank = parsed.text + self._blank, ""
        return parsed

    def finish(self, *, whole: bool) -> Parsed:
        """What was held back. Only in a `whole` reply can a call do without its closing."""
        parsed = Parsed()
        while self._state is _State.CALL and not self.done:
            self._end_open_call(parsed, whole)
        if self._state is _State.THINKING:
            parsed.thinking += self._held.rstrip()
        elif self._state is not _State.HEADER and not self.done:
            self._show(self._held, parsed)
        if not self.calls:
            parsed.text += self._blank
        self._held = self._blank = ""
        return parsed

    def _drain(self, parsed: Parsed) -> None:
        """Each step says whether it got past a mark, so that there may be more to do."""
        while self._held and not self.done and _STEPS[self._state](self, parsed):
            pass

    def _start(self, parsed: Parsed) -> bool:
        syntax, begun = self._syntax, self._held.lstrip()
        marks = dict.fromkeys(syntax.silent, _State.START)
        if syntax.channels:
            marks |= dict.fromkeys(_HEADER_STARTS, _State.HEADER)
        elif syntax.thinking:
            marks |= {syntax.thinking[0]: _State.THINKING, syntax.thinking[1]: _State.START}
        if syntax.calls and syntax.calls.leading:
            marks[syntax.calls.opening] = _State.CALL
        for mark, state in marks.items():
            if begun.startswith(mark):
                self._enter(state, begun if state in (_State.HEADER, _State.CALL) else begun[len(mark) :])
                return True
        if any(mark.startswith(begun) for mark in marks):
            return False
        self._state = _State.TEXT
        return True

    def _header(self, parsed: Parsed) -> bool:
        header, ended, body = self._held.partition(HEADER_END)
        if not ended:
            return False
        if _FOR_A_TOOL in header and self._syntax.calls and not self._syntax.calls.opening:
            self._enter(_State.CALL, self._held)
        elif _FOR_ITSELF.search(header):
            self._enter(_State.THINKING, body)
        else:
            self._blank = "\n\n" if self._has_text else ""
            self._enter(_State.TEXT, body)
        return True

    def _thinking(self, parsed: Parsed) -> bool:
        syntax = self._syntax
        ends = _MESSAGE_ENDS if syntax.channels or not syntax.thinking else syntax.thinking[1:]
        body, mark, rest = _split(self._held.lstrip("\n") if self._after_mark else self._held, ends)
        if certain := body.rstrip():
            parsed.thinking += ("\n\n" if self._after_mark and self._has_thinking else "") + certain
            self._after_mark, self._has_thinking = False, True
        if mark:
            self._enter(_State.START, rest)
        else:
            self._held = body[len(certain) :] + rest
        return bool(mark)

    def _text(self, parsed: Parsed) -> bool:
        syntax = self._syntax
        opening = syntax.calls.opening if syntax.calls and not syntax.calls.leading else ""
        ends = _MESSAGE_ENDS if syntax.channels else ()
        text, mark, self._held = _split(self._held, [*filter(None, [opening]), *ends, *syntax.silent])
        self._show(text, parsed)
        if mark and mark == opening:
            self._enter(_State.CALL, mark + self._held)
        elif mark in ends:
            self._enter(_State.START, self._held)
        return bool(mark)

    def _call(self, parsed: Parsed) -> bool:
        """An argument may hold the closing too, so a call that does not parse yet stays open."""
        closing = self._call_syntax.closing
        while closing and (end := self._held.find(closing, self._searched)) >= 0:
            if self._take_calls(self._held[:end], parsed):
                self._enter(_State.START if self._syntax.channels else _State.TEXT, self._held[end + len(closing) :])
                return True
            self._searched = end + 1
        self._searched = max(self._searched, len(self._held) - len(closing))
        return False

    def _end_open_call(self, parsed: Parsed, whole: bool) -> None:
        """A malformed call is text, up to its first closing."""
        closing = self._call_syntax.closing
        call, closed, rest = self._held.partition(closing) if closing else (self._held, "", "")
        if closed or not (whole and self._take_calls(call, parsed)):
            self._show(call.partition(HEADER_END)[2] if self._syntax.channels else call + closed, parsed)
        self._state, self._held = _State.START if self._syntax.channels else _State.TEXT, rest
        self._drain(parsed)

    def _take_calls(self, text: str, parsed: Parsed) -> bool:
        syntax = self._call_syntax
        calls = syntax.read(text if syntax.leading else text.removeprefix(syntax.opening))
        for name, arguments in calls if syntax.several else calls[:1]:
            # A lone surrogate, which a model can write as an escape, must stay one for the text to be Unicode.
            written = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
            digest = hashlib.sha256(ascii((self._salt, self.calls, name, written)).encode()).hexdigest()
            parsed.tool_calls.append(tool_call(f"call_{digest[:24]}", name, written))
            self.calls += 1
        if calls and not self._has_text:
            self._blank = ""
        return bool(calls)

    def _show(self, text: str, parsed: Parsed) -> None:
        if self._after_mark:
            text = text.lstrip("\n")
            self._after_mark = not text
        certain = text.rstrip() if self._syntax.calls else text
        if certain:
            parsed.text += self._blank + certain
            self._blank, self._has_text = "", True
        self._blank += text[len(certain) :]

    def _enter(self, state: _State, held: str) -> None:
        self._state, self._held, self._after_mark, self._searched = state, held, True, 0

    @property
    def _call_syntax(self) -> CallSyntax:
        assert self._syntax.calls is not None
        return self._syntax.calls


_STEPS: dict[_State, Callable[[ReplyParser, Parsed], bool]] = {
    _State.START: ReplyParser._start,
    _State.HEADER: ReplyParser._header,
    _State.THINKING: ReplyParser._thinking,
    _State.TEXT: ReplyParser._text,
    _State.CALL: ReplyParser._call,
}


def _split(text: str, marks: Sequence[str]) -> tuple[str, str, str]:
    """Like `partition`, at the first of the marks. With none, the last part is what may be the start of one."""
    if found := [(start, mark) for mark in marks if (start := text.find(mark)) >= 0]:
        start, mark = min(found)
        return text[:start], mark, text[start + len(mark) :]
    start = len(text) - max((overlap(text, mark) for mark in marks), default=0)
    return text[:start], "", text[start:]
