"""Decoding a chat's reply again with no drafter."""

from threading import Event

from edgespec.chat.messages import Conversation, Message
from edgespec.chat.prompt_requests import next_request
from edgespec.chat.streams import fingerprint
from edgespec.errors import UsageError
from edgespec.session.engine import Engine
from edgespec.session.handles.comparing import compare
from edgespec.session.handles.handle import SequenceHandle
from edgespec.session.results import Comparison, Reply


def replay(
    engine: Engine, before: Conversation, message: Message, live: SequenceHandle | None, cancel: Event | None
) -> Comparison:
    """`message` is the reply to `before`. `live` is the chat's sequence, whose caches are copied and not changed."""
    if not (message.tokens and message.settings and message.stats and message.finish_reason):
        raise UsageError("Only a reply that edgespec generated can be compared.")
    settings = message.settings.replace(max_tokens=len(message.tokens))
    request, _ = next_request(engine.model, before, settings, message.tool_choice, Message("assistant", ""))
    if fingerprint(engine.model, request) != message.fingerprint:
        raise UsageError(
            "This reply cannot be replayed, since the model, its settings or the text that it sees have changed. "
            "Regenerate it first."
        )
    drafted = Reply(
        text=message.content,
        thinking=message.thinking,
        tool_calls=list(message.tool_calls),
        tokens=list(message.tokens),
        finish_reason=message.finish_reason,
        seed=settings.seed or 0,
        stats=message.stats,
    )
    sequence = live.fork() if live else SequenceHandle.start(engine, request)
    try:
        return compare(sequence, request, drafted, cancel)
    finally:
        sequence.close(keep=False)
