"""What came of reading the files and pictures of recent requests, since a client sends them again at every turn."""

import hashlib
import threading
from collections.abc import Callable

from edgespec.errors import InputError

_MOST_FILES = 4096
_MOST_CHARACTERS = 2**24

# By kind and digest, least recently used first: a file's text, and why it was refused, if it was.
_outcomes: dict[tuple[str, bytes], tuple[str, str]] = {}
_lock = threading.Lock()


def read_once(kind: str, data: bytes, read: Callable[[], str]) -> str:
    """What `read` returns or raises, without calling it if these bytes were lately read as this kind of file."""
    key = kind, hashlib.sha256(data).digest()
    with _lock:
        if outcome := _outcomes.pop(key, None):
            _outcomes[key] = outcome
    if outcome is None:
        try:
            outcome = read(), ""
        except InputError as error:  # a scan takes as long to refuse as another PDF takes to read
            outcome = "", str(error)
        with _lock:
            _outcomes[key] = outcome
            characters = sum(len(text) for text, _ in _outcomes.values())
            while len(_outcomes) > _MOST_FILES or characters > _MOST_CHARACTERS:
                characters -= len(_outcomes.pop(next(iter(_outcomes)))[0])
    text, refusal = outcome
    if refusal:
        raise InputError(refusal)
    return text
