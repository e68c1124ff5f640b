"""Running the tools that a reply calls, and replying to their results."""

import contextlib
import itertools
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from threading import Event

from edgespec.chat.messages import Message, ToolChoice
from edgespec.chat.record import Record
from edgespec.chat.replies import Replier
from edgespec.chat.tools.functions import Function, run
from edgespec.chat.tools.server_calls import Caller
from edgespec.chat.tools.server_tools import ServerTool
from edgespec.notices import notice
from edgespec.session.handles.handle import Stream
from edgespec.session.results import Chunk
from edgespec.session.settings import Settings


@dataclass(frozen=True)
class ToolLoop:
    """The replies to one message of the user's."""

    record: Record
    replier: Replier
    functions: Mapping[str, Function | ServerTool]
    caller: Caller
    max_rounds: int
    used_rounds: int  # before the first of these replies

    def run(self, stream: Stream, settings: Settings, choice: ToolChoice, cancel: Event | None) -> Stream:
        """Yield a reply's chunks, run the tools that it calls, and reply to their results, until it calls none."""
        record, functions = self.record, self.functions
        run_by_user = {tool["function"]["name"] for tool in record.conversation.tools} - functions.keys()
        for rounds in itertools.count(self.used_rounds):
            ended = None
            with contextlib.closing(stream):
                for chunk in stream:
                    ended = record.messages if chunk.reply and chunk.reply.finish_reason == "tool_calls" else None
                    yield chunk
            if ended is not record.messages:  # the reply called nothing, or its reader has changed the chat since
                return
            if rounds >= self.max_rounds:
                notice(f"The model still calls tools after {rounds} rounds of them, so its last calls were not run.")
                return
            for call in record.conversation.pending_calls:
                if isinstance(tool := functions.get(call["function"]["name"]), ServerTool):
                    if not (yield from self._run_served(self.caller.run(call, tool))):
                        return
                elif call["function"]["name"] not in run_by_user and not (cancel and cancel.is_set()):
                    record.add_result(call["id"], run(call, functions))
            if record.conversation.pending_calls:
                return
            stream = self.replier.reply(record.messages, settings, choice, cancel)

    def _run_served(self, steps: Generator[Chunk | Message, None, None]) -> Generator[Chunk, None, bool]:
        """Yield a call's chunks, and keep the latest of its results. False if the reader changes the chat meanwhile."""
        before = expected = self.record.messages
        with contextlib.closing(steps):
            for step in steps:
                if isinstance(step, Message):
                    self.record.change(messages=(*before, step))
                    expected = self.record.messages
                else:
                    yield step
                if self.record.messages is not expected:
                    return False
        return True
