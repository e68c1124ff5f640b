"""The text that a model reads while it is quantized, as that model's tokens."""

import datetime
from itertools import cycle
from pathlib import Path

from edgespec.errors import InputError
from edgespec.models.tokenizer import Tokenizer

_ROW_TOKENS, _MOST_TOKENS = 256, 4096
_DATE = datetime.date(2026, 1, 1)  # some templates write today's, and the weights must come out the same on any day


def calibration_tokens(tokenizer: Tokenizer, context: int) -> list[list[int]]:
    """Rows of one length. Attention rests on a sequence's first token, so they begin as a chat or a document does."""
    tokens, length = tokenizer.encode(_text(tokenizer), start=True)[:_MOST_TOKENS], min(_ROW_TOKENS, context)
    openings = cycle((tokens[:1], tokenizer.encode("", start=True)))
    starts = range(0, max(1, len(tokens) - length), length)
    return [[*opening, *tokens[start + 1 :]][:length] for opening, start in zip(openings, starts, strict=False)]


def _text(tokenizer: Tokenizer) -> str:
    """A conversation in the model's chat template, or its bare turns if there is none that keeps them."""
    import tomllib

    turns = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["turns"]
    messages = [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]
    bare = "\n\n".join(turns)
    try:
        rendered = tokenizer.render(messages, reply=False, date=_DATE)
    except InputError:
        return bare
    return rendered if len(rendered) > len(bare) / 2 else bare  # a template for one task may keep only the last turn
