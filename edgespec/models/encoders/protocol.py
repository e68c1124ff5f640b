"""What an embedder or a reranker asks of its network."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Text(NamedTuple):
    """One input: a text, or a query and a document together."""

    ids: list[int]
    types: list[int]  # for each id, 1 if the network is told that it belongs to the second of a pair


class Network(Protocol):
    vocabulary: int
    width: int
    max_tokens: int
    batch_rows: int  # the most in a batch of several texts, each counted as the longest

    @property
    def nbytes(self) -> int:
        """Of its weights."""

    def bytes_for(self, texts: Sequence[Text]) -> int:
        """About the most that `run` holds at once."""

    def run(self, texts: Sequence[Text]) -> Generator[None, None, list[np.ndarray]]:
        """Each text's last hidden states, [rows, width]. It yields after each short piece of evaluated work."""
