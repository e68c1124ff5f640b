"""Recent responses, in memory, for clients that refer to them by id."""

import threading
from dataclasses import dataclass
from typing import Any

from edgespec.chat.content import text_in
from edgespec.notices import notice_once
from edgespec.server.dialects.writing import Json, encoded, is_own_id
from edgespec.server.failures import Failure

MOST_RESPONSES = 1000
MOST_BYTES = 128 * 2**20  # of JSON
_REMEDY = "Send the whole conversation as input, with no previous_response_id."


@dataclass(frozen=True)
class _Stored:
    response: Json
    conversation: list[Any]  # the items that it was given, and then its own
    by_id: dict[str, Json]
    size: int


class ResponseStore:
    """Past a cap, the least recently used response goes. Any thread may use the store."""

    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}  # least recently used first
        self._lock = threading.Lock()

    def keep(self, given: list[Any], response: Json) -> None:
        """Store a response with the whole conversation that it answered, so that it outlives those before it."""
        items = [*given, *response["output"]]
        # An id that a client chose could be guessed by another, so only the server's own are looked up.
        by_id = {item["id"]: item for item in items if isinstance(item, dict) and is_own_id(text_in(item, "id"))}
        stored = _Stored(response, items, by_id, len(encoded({"input": given, "response": response})))
        if stored.size > MOST_BYTES:
            notice_once("A conversation is too large for its response to be stored. Send it whole, with store false.")
            return
        with self._lock:
            self._stored[response["id"]] = stored
            size = sum(each.size for each in self._stored.values())
            while len(self._stored) > MOST_RESPONSES or size > MOST_BYTES:
                size -= self._stored.pop(next(iter(self._stored))).size

    def conversation(self, id: str) -> list[Any]:
        """All the items up to the end of a response."""
        with self._lock:
            if id not in self._stored:
                message = f"Previous response with id {id!r} not found. {_REMEDY}"
                raise Failure(400, "previous_response_not_found", message, "previous_response_id")
            return self._use(id).conversation

    def item(self, id: str) -> Json | None:
        """An item of any stored conversation."""
        with self._lock:
            holder = next((key for key in reversed(self._stored) if id in self._stored[key].by_id), None)
            return None if holder is None else self._use(holder).by_id[id]

    def response(self, id: str, *, forget: bool = False) -> Json:
        """A response as it was given."""
        with self._lock:
            if id not in self._stored:
                raise Failure(404, "not_found", f"Response with id {id!r} not found.")
            return (self._stored.pop(id) if forget else self._use(id)).response

    def _use(self, id: str) -> _Stored:
        self._stored[id] = self._stored.pop(id)
        return self._stored[id]
