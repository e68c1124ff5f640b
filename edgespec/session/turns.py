"""Sharing a thread between its models."""

import time

from edgespec.session.scheduling.worker import Owner


class TimeShare:
    """For long work on the models' thread, such as a load, which would otherwise hold up their requests."""

    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._owed = 0.0  # seconds. Negative after a round that took more than its share

    def give_turns(self) -> None:
        """Run the thread's models for as long as the work has taken since the last call, or until they are idle."""
        now = time.perf_counter()
        deadline = now + (now - self._since) + self._owed
        while time.perf_counter() < deadline and Owner.current().take_turn():
            pass
        self._since = time.perf_counter()
        self._owed = min(0.0, deadline - self._since)
