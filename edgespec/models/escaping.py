"""Text that spells a control token, marked so that it is encoded as the text that it is."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import product

_MARKER = "\U000f0000"  # of private use; it is dropped as the text is encoded
_SPELLINGS = (ascii(_MARKER)[1:-1], json.dumps(_MARKER)[1:-1])


def escaper(controls: Iterable[str]) -> Callable[[str], str]:
    """A marker goes inside each token, where it breaks the token for a template as well as for the tokenizer."""
    rests: dict[str, list[str]] = {}
    for text in sorted(controls):
        if len(text) > 1:
            rests.setdefault(text[0], []).append(re.escape(text[1:]))
    pattern = re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")
    return lambda text: pattern.sub(rf"\g<0>{_MARKER}", text)


def between_markers(text: str) -> list[str]:
    """The pieces that must be encoded apart."""
    return text.split(_MARKER)


def with_markers_restored(prompt: str) -> str:
    """A template that prints a list as Python does, or as JSON in ASCII, spells the marker out for the model to see."""
    if "\\" in prompt:  # far quicker to find than a spelling
        for opening, spelling in product("<[", _SPELLINGS):
            prompt = prompt.replace(opening + spelling, opening + _MARKER)
    return prompt
