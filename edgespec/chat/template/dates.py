"""The date that a template is told for a conversation that arrives whole with each request."""

import datetime
import threading
from collections.abc import Sequence

from edgespec.chat.messages import Message

_REMEMBERED = 4096  # conversations
_begun: dict[int, str] = {}  # by the hash of the first message, oldest first
_lock = threading.Lock()


def date_for(messages: Sequence[Message]) -> str:
    """The day on which a conversation began. Today's would change its prompt at midnight, and lose its cache."""
    key, goes_on = hash(messages[0].content), any(message.role == "assistant" for message in messages)
    with _lock:
        known = _begun.pop(key, None)
        _begun[key] = known if known and goes_on else datetime.date.today().isoformat()
        if len(_begun) > _REMEMBERED:
            del _begun[next(iter(_begun))]
        return _begun[key]
