"""The agent's loop: reply, run the functions that the reply calls, and reply to their results."""

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import count
from threading import Event
from typing import TYPE_CHECKING

from edgespec.chat.messages import Message
from edgespec.chat.tools.functions import Function, run
from edgespec.notices import notice
from edgespec.session.handles.handle import Stream

if TYPE_CHECKING:
    from edgespec.chat.chat import Chat


def run_tools(
    chat: "Chat",
    functions: Mapping[str, Function],
    stream: Stream,
    reply_to: Callable[[tuple[Message, ...]], Stream],
    cancel: Event | None,
) -> Stream:
    """Yield the chunks of each reply in turn. A call to a tool that is only a definition is left to the caller."""
    theirs = {tool["function"]["name"] for tool in chat.tools} - functions.keys()
    for rounds in count():
        ended = None
        with closing(stream):
            for chunk in stream:
                ended = chat.messages if chunk.reply and chunk.reply.finish_reason == "tool_calls" else None
                yield chunk
        if ended is not chat.messages:  # it called nothing, or the caller has moved on meanwhile
            return
        if rounds >= chat.max_tool_rounds:
            notice(f"The model still calls tools after {rounds} rounds of them, so its last calls were not run.")
            return
        for call in chat.conversation.pending_calls:
            if call["function"]["name"] not in theirs and not (cancel and cancel.is_set()):
                chat.add_result(call["id"], run(call, functions))
        if chat.conversation.pending_calls:
            return
        stream = reply_to(chat.messages)
