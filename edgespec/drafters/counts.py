"""Which token has followed each run of tokens in a session's replies, and how often, in a table of fixed size."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from edgespec.drafters.copying import doubt
from edgespec.models.memory import HostBytes

RUN_SIZES = (32, 16, 8, 4, 2)
_SLOT_BYTES = 10
_MOST_SEEN = 64  # counts are halved here, so that a new habit soon replaces an old one
_LEAST_CHANCE = 0.1  # of a whole draft, below which no row pays


class Counts:
    """A slot holds one run's leading successor, by majority vote. A new run takes the slot from an older one.

    The scope is part of every key, so no scope reads what another wrote.
    """

    def __init__(self, nbytes: int) -> None:
        self._slots, self._memory = max(1, nbytes // _SLOT_BYTES), HostBytes()
        self._memory.set(nbytes)
        self._tags, self._tokens = (np.zeros(self._slots, np.uint32).data for _ in range(2))
        # How often the run came, and the votes for its successor less those against.
        self._seen, self._lead = (np.zeros(self._slots, np.uint8).data for _ in range(2))

    def add(self, scope: str, tokens: Sequence[int], new: int) -> None:
        """Count each of the last `new` tokens as the successor of the runs that end before it."""
        for at, size in product(range(len(tokens) - new, len(tokens)), RUN_SIZES):
            if size <= at:
                self._vote(*self._place(scope, tokens[at - size : at]), tokens[at])

    def continuation(self, scope: str, before: Sequence[int], most: int) -> tuple[list[int], list[float]]:
        """The likeliest next tokens, and the chance of each given those before it."""
        tokens, start = list(before), len(before)
        chances: list[float] = []
        whole = 1.0
        while len(chances) < most and whole >= _LEAST_CHANCE and (found := self._successor(scope, tokens)):
            tokens.append(found[0])
            chances.append(found[1])
            whole *= found[1]
        return tokens[start:], chances

    def _successor(self, scope: str, before: Sequence[int]) -> tuple[int, float] | None:
        """The successor of the longest known run, and its chance."""
        for size in RUN_SIZES:
            if size <= len(before):
                slot, tag = self._place(scope, before[-size:])
                if self._tags[slot] == tag and (seen := self._seen[slot]):
                    votes = (seen + self._lead[slot]) / 2
                    return self._tokens[slot], votes / (seen + doubt(size))
        return None

    def _place(self, scope: str, run: Sequence[int]) -> tuple[int, int]:
        key = hash((scope, *run))
        return key % self._slots, (key >> 32) & 0xFFFFFFFF

    def _vote(self, slot: int, tag: int, token: int) -> None:
        seen, lead = (self._seen[slot], self._lead[slot]) if self._tags[slot] == tag else (0, 0)
        if token == self._tokens[slot]:
            lead += 1
        elif lead > 1:
            lead -= 1
        else:  # a tie goes to the latest
            self._tokens[slot], lead = token, 1 - lead
        if seen + 1 >= _MOST_SEEN:
            seen, lead = seen // 2, lead // 2
        self._tags[slot], self._seen[slot], self._lead[slot] = tag, seen + 1, lead
