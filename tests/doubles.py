"""Drafters and a target whose behaviour a test chooses."""

from dataclasses import replace

import mlx.core as mx

import edgespec
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.protocols import Output
from tests.tiny import END, WIDTH

RIGHT = {
    "always": lambda position: True,
    "sometimes": lambda position: position % 7 not in (2, 5, 6),
    "never": lambda position: False,
}


class Knowing:
    """A drafter that is told the whole sequence, and gets it right at the positions that `right` says."""

    name = "knowing"
    taps = ()
    longest = 64
    size = 0.0
    nbytes = 0
    free = False

    def __init__(self, tokens, right="always"):
        self.tokens, self.right, self.identity = tokens, RIGHT[right], right

    def begin(self):
        return self

    fork = begin

    def backlog(self, context):
        return 0

    def read_ahead(self, context, end, most):
        return False

    def bytes_for(self, tokens):
        return 0

    def propose(self, context, draft):
        positions = range(len(context.tokens), len(self.tokens))[: draft.room]
        guesses = [self.tokens[at] if self.right(at) else (self.tokens[at] + 1) % 256 for at in positions]
        draft.copy(guesses, [0.9] * len(guesses))

    def accept(self, count):
        pass

    rewind = load = accept

    def export(self):
        return {}


class Script:
    """A real runner and cache, whose logits are replaced so that `tokens` come from position `start` on."""

    def __init__(self, runner):
        self.runner, self.new_cache, self.pads = runner, runner.new_cache, runner.pads
        self.tokens, self.start = [], 0

    def run(self, batch, taps=()):
        ends = [rows.cache.length + rows.tokens.size for rows in batch]
        output = self.runner.run(batch, taps)
        if output.logits is None:
            return output
        places = [
            at + 1 - self.start for rows, end in zip(batch, ends, strict=True) for at in range(end - rows.scored, end)
        ]
        chosen = mx.array([self.tokens[at] if 0 <= at < len(self.tokens) else END for at in places])
        return Output(output.logits * 0 + 50.0 * (mx.arange(WIDTH) == chosen[:, None]), output.features)


def scripted(folder):
    """A session, and the script that it follows."""
    model = load_model(str(folder), progress=ignore)
    script = Script(model.runner)
    return edgespec.Session(replace(model, runner=script)), script
