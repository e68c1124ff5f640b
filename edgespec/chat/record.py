"""A chat's conversation as it now stands. Every change to it passes through here, and so reaches the library."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edgespec.chat.messages import Conversation, Message
from edgespec.chat.tools.functions import result_text
from edgespec.errors import InputError
from edgespec.interrupts import uninterrupted


class Record:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.on_change: Callable[[Conversation], None] | None = None

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.conversation.messages

    @uninterrupted()
    def change(self, **changes: Any) -> None:
        self.conversation = replace(self.conversation, **changes)
        if self.on_change:
            self.on_change(self.conversation)

    def replace_last(self, message: Message) -> None:
        self.change(messages=(*self.messages[:-1], message))

    def add_result(self, call_id: str, result: object) -> None:
        self.require_pending(call_id)
        self.change(messages=(*self.messages, Message("tool", result_text(result), tool_call_id=call_id)))

    def require_pending(self, call_id: str) -> None:
        if call_id not in [call["id"] for call in self.conversation.pending_calls]:
            raise InputError(f"No call with the id {call_id!r} is waiting for its result.")
