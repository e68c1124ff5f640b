"""Guessing a draft model's next tokens from n-grams, so that one of its passes can give several.

A pass on a CPU is bound by memory, so a few more rows are nearly free. The model still chooses every token: a row is
used only if the hint before it was its own choice. Where the two disagree, the model is right far more often.
"""

from collections.abc import Sequence

from edgespec.models.model import Model

_LENGTHS = {4: 4, 2: 3, 1: 1}  # of a hint, by the tokens that match
SEARCHED = 1024  # the latest tokens


def takes_hints(model: Model, sequences: int) -> bool:
    """The host must see each token, and wrong rows must be cheap to drop. A batch has no free rows left."""
    return sequences == 1 and model.backend.cheap_sync and model.trimmable


def hint_after(tokens: Sequence[int], most: int) -> list[int]:
    """What came next when the last tokens were last seen."""
    text = "".join(map(chr, tokens[-SEARCHED:]))  # a character for each token, so that `rfind` does the search
    for size, length in _LENGTHS.items():
        if (start := text.rfind(text[-size:], 0, -1)) >= 0:
            return [ord(character) for character in text[start + size : start + size + min(length, most)]]
    return []
