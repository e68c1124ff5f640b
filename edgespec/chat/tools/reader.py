"""Finds the calls in a reply, and decides what is a call and what only looks like one."""

from collections.abc import Sequence

import regex

from edgespec.chat.messages import Tool
from edgespec.chat.tools.formats import CallFormat
from edgespec.chat.tools.json_calls import FENCE, json_head, read_json_calls
from edgespec.chat.tools.layout import NAME, Layout, literal, one_of
from edgespec.chat.tools.readings import DescribedReader
from edgespec.chat.tools.schemas import Members, resolved
from edgespec.session.output.tool_calls import Calls

_NEVER = "(?!)"
_LINE_START = r"(?<=^[ \t]*)"
_AT_LINE_START = regex.compile(_LINE_START, regex.MULTILINE)
_LONE_BACKTICK = regex.compile("(?<!`)`(?!`)")


class CallReader:
    """The `CallSyntax` of one format and some tools.

    A call with its opening mark may name any tool. One without must name a known tool, and one with no mark at all
    must also begin a line and end the reply. Nothing in inline code is a call.
    """

    def __init__(self, format: CallFormat, tools: Sequence[Tool], *, several: bool = True) -> None:
        self.several = several
        self._format, self._layout = format, Layout(format)
        functions = [tool["function"] for tool in tools]
        self._tools = {each["name"]: Members.of_tool(resolved(each["parameters"])) for each in functions}
        self._described = DescribedReader(self._layout, self._tools)
        self._head = regex.compile("|".join(self._heads()), regex.MULTILINE)

        opening, closing = literal(format.opening), literal(format.closing)
        self._described_opening = regex.compile(rf"(?:{opening})?\s*(?:{self._layout.list_opening})?")
        self._json_opening = regex.compile(rf"(?:{opening})?\s*(?P<fence>{FENCE})?")
        self._spare_brackets = regex.compile(r"(?:\s*[\]}])*")
        self._fence_closing = regex.compile(r"(?:\s*```)?")
        self._closing = regex.compile(rf"\s*{closing}" if closing else _NEVER)
        self._after_tagged = regex.compile(rf"\s*(?:{opening}|\Z)")
        # Text between tags may hold the closing mark, so such a call is not certain until the next one begins.
        checkpoint = rf"{closing}\s*{opening}" if format.is_tagged else closing
        self._checkpoint = regex.compile(checkpoint if closing else _NEVER)

    def find(self, text: str, start: int) -> tuple[int, bool]:
        """Where the next call begins and True, or else the first place at which one may yet begin and False."""
        while (found := self._head.search(text, start, partial=True)) and found.start() < len(text):
            if not _is_in_code(text, found.start()):
                return found.start(), not found.partial
            start = found.start() + 1
        return len(text), False

    def checkpoints(self, text: str, start: int) -> list[int]:
        """The lengths past `start` at which the text may hold a whole call that it did not hold before."""
        longest = len(self._format.closing) + len(self._format.opening) + 64  # with the blank space between them
        return [
            found.end() for found in self._checkpoint.finditer(text, max(0, start - longest)) if found.end() > start
        ]

    def read(self, text: str, start: int, *, whole: bool) -> tuple[Calls, int] | None:
        """The calls that begin at `start`, and where they end. `whole` says that the model ended its reply here."""
        has_opening = text.startswith(self._format.opening, start) and bool(self._format.opening + self._format.closing)
        for calls, end, is_certain in (self._read_described(text, start), self._read_json(text, start)):
            if not calls or not (has_opening or all(name in self._tools for name, _ in calls)):
                continue
            if closing := self._closing.match(text, end):
                if (
                    whole
                    or not self._format.is_tagged
                    or (is_certain and self._after_tagged.match(text, closing.end()))
                ):
                    return calls, closing.end()
            elif (whole or is_certain) and self._ends_unclosed(text, start, end, has_opening, whole):
                return calls, end
        return None

    def skip(self, text: str) -> int:
        """The length of the call that begins some text and cannot be read. It is at least 1.

        An argument of it may quote a call, which must not be made. So it runs to its own closing mark, if it has marks.
        """
        opening, closing = self._format.opening, self._format.closing
        if not (opening and closing and (text.startswith(opening) or self._format.is_tagged)):
            return 1
        depth = 1
        for mark in regex.compile(one_of([opening, closing])).finditer(text, 1):
            depth += 1 if mark[0] == opening else -1
            if not depth:
                return mark.end()
        return len(text)

    def read_sample(self, turn: str, *, as_described: bool) -> Calls:
        """The calls in a turn that a template wrote, if they have this format's marks."""
        format, layout = self._format, self._layout
        if as_described:
            start = "" if format.opening or format.closing else r"\A\s*"
            opening = regex.search(f"{start}{layout.opening}(?={layout.before_name})", turn)
            reading = opening and self._described.read(turn, opening.end())
            return reading.calls if reading else []
        if format.is_json and format.opening and format.opening in turn:
            return self._read_json(turn, turn.index(format.opening))[0]
        return []

    def _heads(self) -> list[str]:
        """The patterns for the ways in which a call may begin."""
        format, layout, known = self._format, self._layout, one_of(self._tools)
        name_end = layout.after_name or rf"\s*(?:{layout.before_key}|{layout.closing})"
        unmarked = f"{layout.list_opening}{layout.before_name}{known}{name_end}"
        bare_json = json_head(known, needs_arguments=bool(format.opening or format.closing))
        heads = [("" if format.closing else _LINE_START) + unmarked, rf"(?:(?<=\A\s*){FENCE}|{_LINE_START}){bare_json}"]
        if format.opening or format.closing:
            # Where nothing follows a name, only an argument tells an unknown one from a word.
            unknown = NAME + (layout.after_name or rf"\s*{layout.before_key}")
            opening = rf"{layout.opening}\s*" if format.opening else ""
            heads.append(rf"{opening}{layout.before_name}(?:{known}{name_end}|{unknown})")
        if format.opening:
            heads.append(rf'{literal(format.opening)}\s*(?:{FENCE})?(?:\[\s*)?\{{\s*"')
        return heads

    def _read_described(self, text: str, start: int) -> tuple[Calls, int, bool]:
        reading = self._described.read(text, _end(self._described_opening, text, start))
        if reading is None:
            return [], start, False
        end = reading.end if self._format.is_tagged else _end(self._spare_brackets, text, reading.end)
        return reading.calls, end, not reading.doubt

    def _read_json(self, text: str, start: int) -> tuple[Calls, int, bool]:
        opening = self._json_opening.match(text, start)
        assert opening is not None
        calls, end = read_json_calls(text, opening.end())
        return calls, _end(self._fence_closing if opening["fence"] else self._spare_brackets, text, end), True

    def _ends_unclosed(self, text: str, start: int, end: int, has_opening: bool, whole: bool) -> bool:
        """Whether calls that have no closing mark are over all the same."""
        following, has_next = self.find(text, end)
        between = text[end : following if has_next else None]
        if not (has_next or whole):
            return False
        has_marks = has_opening or (self._format.is_tagged and text[start] not in "[{`")
        if not has_marks:
            return not between.strip() and bool(_AT_LINE_START.match(text, start))
        # A closing mark that comes later shows that the call went on in some way that could not be read.
        return not (self._format.closing and self._format.closing in between)


def _end(pattern: "regex.Pattern[str]", text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _is_in_code(text: str, at: int) -> bool:
    line = text[text.rfind("\n", 0, at) + 1 : at]
    return len(_LONE_BACKTICK.findall(line)) % 2 == 1
