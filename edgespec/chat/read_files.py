"""What came of reading the files and pictures of recent requests, since a client sends them again at every turn."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

from edgespec.errors import InputError

MOST_FILES = 4096
MOST_CHARACTERS = 2**24


@dataclass(frozen=True)
class _Outcome:
    text: str = ""
    refusal: str = ""  # a scan takes as long to refuse as another PDF takes to read


_outcomes: dict[tuple[str, bytes], _Outcome] = {}  # by kind and digest, least recently used first
_lock = threading.Lock()


def read_once(kind: str, data: bytes, read: Callable[[], str]) -> str:
    """What `read` returns or raises, without calling it if these bytes were lately read as this kind of file."""
    key = kind, hashlib.sha256(data).digest()
    with _lock:
        if outcome := _outcomes.pop(key, None):
            _outcomes[key] = outcome
    if outcome is None:
        try:
            outcome = _Outcome(text=read())
        except InputError as error:
            outcome = _Outcome(refusal=str(error))
        _keep(key, outcome)
    if outcome.refusal:
        raise InputError(outcome.refusal)
    return outcome.text


def _keep(key: tuple[str, bytes], outcome: _Outcome) -> None:
    with _lock:
        _outcomes[key] = outcome
        characters = sum(len(each.text) for each in _outcomes.values())
        while len(_outcomes) > MOST_FILES or characters > MOST_CHARACTERS:
            characters -= len(_outcomes.pop(next(iter(_outcomes))).text)
