"""A sequence with pictures, as a draft model is given it."""

from collections.abc import Sequence
from dataclasses import replace

from edgespec.drafters.protocol import Context
from edgespec.models.prompt import Prompt, Span
from edgespec.models.vision.vision import Vision

# A picture's first row in the target's sequence, the row after its last, and how many rows it has for the drafter.
PictureRows = tuple[int, int, int]


class DraftPrompt:
    """The target's prompt with each picture in one tile of the draft model's own, or left out if it cannot see.

    One tile, since a small model's tower is as slow as a large one's, and would double the wait for a picture.
    """

    def __init__(self, source: Prompt, vision: Vision | None) -> None:
        self.source = source
        self.swaps: list[PictureRows] = []
        spans: list[Span] = []
        for rows, picture, theirs in source.runs():
            if picture is None:
                spans += theirs
            else:
                ours = vision.spans(picture, tiles=1) if vision else []
                self.swaps.append((rows.start, rows.stop, sum(len(span.tokens) for span in ours)))
                spans += ours
        self.prompt = Prompt(tuple(spans))

    def of(self, context: Context) -> Context:
        return replace(context, tokens=[*self.prompt.tokens, *context.tokens[len(self.source) :]], prompt=self.prompt)


def draft_length(length: int, swaps: Sequence[PictureRows]) -> int:
    """How many of the draft model's rows rest only on the target's first `length`."""
    length = next((start for start, end, _ in swaps if start < length < end), length)
    return length + sum(rows - (end - start) for start, end, rows in swaps if end <= length)
