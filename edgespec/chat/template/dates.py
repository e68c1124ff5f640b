"""The date that a template is told for a conversation that arrives whole with each request."""

import datetime
import threading
from collections.abc import Sequence

from cachetools import LRUCache

from edgespec.chat.messages import Message

_begun = LRUCache[int, str](4096)  # by the hash of a conversation's first message
_lock = threading.Lock()


def date_for(messages: Sequence[Message]) -> str:
    """The day on which a conversation began. Today's would change its prompt at midnight, and lose its cache."""
    key, goes_on = hash(messages[0].content), any(message.role == "assistant" for message in messages)
    with _lock:
        if not (goes_on and key in _begun):
            _begun[key] = datetime.date.today().isoformat()
        return _begun[key]
