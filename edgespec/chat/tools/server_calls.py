"""One call of a server's tool, from the question to the user to the text of its result."""

import json
from collections.abc import Callable, Collection, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Event
from typing import Any, get_args

from edgespec.chat.mcp.approval import Answer, Approve, ToolRequest, is_named
from edgespec.chat.messages import Message
from edgespec.chat.tools.server_tools import ServerTool
from edgespec.errors import EdgespecError, InputError
from edgespec.notices import notice
from edgespec.session.output.tool_calls import ToolCall
from edgespec.session.results import Chunk

_BEGUN = "The call has begun and has given no result. It may have taken effect."
_DENIED = "Error: the user denied the call to {}, so it was not run."  # SmolLM3 parrots any advice in it
_NOT_RUN = "Error: the user stopped the reply, so the call to {} was not run."
_STOPPED = "Error: the user stopped this call before it gave a result. It may have taken effect."
_CLOSED = "Error: the tool's server was turned off before it gave a result."
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Caller:
    """Makes the calls of one message's replies."""

    fit: Callable[[str], str]  # cuts a result that is too long for the context
    allowed: Collection[str]
    approve: Approve | None
    repeats: bool  # whether these replies may replace others
    cancel: Event

    def run(self, call: ToolCall, tool: ServerTool) -> Generator[Chunk | Message, None, None]:
        """Yields a chunk before each wait, then the result. A placeholder result comes first, in case of a crash."""
        text = yield from self._result(call, tool)
        yield Message("tool", text, tool_call_id=call["id"])

    def _result(self, call: ToolCall, tool: ServerTool) -> Generator[Chunk | Message, None, str]:
        """A failure is a result too, so that the model can try another way."""
        try:
            arguments = json.loads(call["function"]["arguments"].strip() or "{}", strict=False)
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # or the server would get other values
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return "Error: the arguments must be a JSON object, with finite numbers and whole characters."
        asked = ToolRequest(
            server=tool.server, tool=tool.name, arguments=arguments, repeats=self.repeats, cancel=self.cancel
        )
        may_run = not self.cancel.is_set() and (yield from self._may_run(asked))
        if self.cancel.is_set():
            return _NOT_RUN.format(call["function"]["name"])
        if not may_run:
            return _DENIED.format(call["function"]["name"])  # many templates do not say whose result it is
        yield Message("tool", _BEGUN, tool_call_id=call["id"], finish_reason="cancelled")
        stop = Event()
        try:
            result = tool.server.call(tool.name, arguments, stop)
            if not (yield from self._wait(result)):
                return _STOPPED
        finally:
            stop.set()  # also at Ctrl-C, and when the stream is closed
        return _CLOSED if result.cancelled() else self.fit(result.result() or "")

    def _may_run(self, request: ToolRequest) -> Generator[Chunk, None, bool]:
        server, tool = request.server, request.tool
        if is_named(server, tool, self.allowed):
            return True
        if not self.approve:
            notice(
                f"The call to {request.label} was denied, with nobody to ask. --allow-tool or allow_tools allows it."
            )
            return False
        if tool in server.always_allowed and not request.repeats:
            return True
        answer = self.approve(request)
        if isinstance(answer, Future):
            answer = answer.result() if (yield from self._wait(answer)) and not answer.cancelled() else "deny"
        if answer not in get_args(Answer):
            raise InputError(f'approve must answer "allow", "always" or "deny", not {answer!r}.')
        if answer == "always":
            try:
                server.set_always_allowed(tool, True)
            except EdgespecError as error:
                notice(f"{error} The tool is allowed this once.")
        return answer != "deny"

    def _wait(self, future: Future[Any]) -> Generator[Chunk, None, bool]:
        """Whether it was done before the reply was stopped."""
        done = Event()
        future.add_done_callback(lambda _: done.set())
        yield Chunk(awaits=future)
        while not (self.cancel.is_set() or done.wait(_POLL_SECONDS)):
            pass
        return done.is_set()
