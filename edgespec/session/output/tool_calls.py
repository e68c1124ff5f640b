"""A call of a tool, in OpenAI's shape."""

from typing import Any, Protocol

ToolCall = dict[str, Any]
Calls = list[tuple[str, dict[str, Any]]]  # names and arguments


class CallSyntax(Protocol):
    """How a model's calls are found in its text. What comes before `start` is given only as context."""

    @property
    def several(self) -> bool:
        """Whether a reply may make more than one call."""

    def find(self, text: str, start: int) -> tuple[int, bool]:
        """Where the next call begins and True, or else the first place at which one may yet begin and False."""

    def checkpoints(self, text: str, start: int) -> list[int]:
        """The lengths past `start` at which the text may hold a whole call that it did not hold before."""

    def read(self, text: str, start: int, *, whole: bool) -> tuple[Calls, int] | None:
        """The calls that begin at `start`, and where they end. `whole` says that the model ended its reply here."""

    def skip(self, text: str) -> int:
        """The length of the call that begins some text and cannot be read. It is at least 1."""


def last_calls(syntax: CallSyntax, text: str) -> tuple[Calls, str]:
    """The last calls in a finished text that have only blank space between them, and the text after them."""
    run: Calls = []
    run_end = at = 0
    while (found := syntax.find(text, at))[1]:
        start = found[0]
        if read := syntax.read(text, start, whole=True):
            run = read[0] if text[run_end:start].strip() else run + read[0]
            run_end = at = read[1]
        else:
            at = start + syntax.skip(text[start:])
    return run, text[run_end:]


def tool_call(id: str, name: str, arguments: str) -> ToolCall:
    """`arguments` is JSON text."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def call_text(call: ToolCall) -> str:
    """As it is shown and searched."""
    return f"{call['function']['name']}({call['function']['arguments']})"


def is_tool_call(value: object) -> bool:
    match value:
        case {"id": str(), "type": "function", "function": {"name": str(), "arguments": str()}}:
            return True
    return False
