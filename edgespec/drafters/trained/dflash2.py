"""DFlash2: a backbone with convolutions, and a selector that rescores each row's best tokens given the token before."""

from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn

from edgespec.drafters.protocol import DraftWriter
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.dflash import Block, DFlash, best_tokens
from edgespec.models.model import Model


class Selector(nn.Module):
    def __init__(self, hidden: int, vocabulary: int, rank: int) -> None:
        super().__init__()
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)
        self.predecessor_codebook = nn.Embedding(vocabulary, rank)
        self.successor_codebook = nn.Embedding(vocabulary, rank)


class DFlash2(DFlash):
    name = "dflash2"
    renames: ClassVar = {"_codebook$": "_codebook.weight"}

    def __init__(self, config: Config, target: Model) -> None:
        super().__init__(config, target)
        self.candidates = self.candidate_count("selector_top_k")
        self.candidate_selector = Selector(target.hidden_size, self.vocabulary, config.count("selector_rank"))

    def write(self, block: Block, draft: DraftWriter) -> None:
        selector, hidden = self.candidate_selector, block.hidden[: draft.room]
        logits = self.logits(hidden)
        candidates = best_tokens(logits, self.candidates)
        scores = mx.take_along_axis(logits, candidates, axis=-1)
        successors = selector.successor_codebook(candidates) * selector.hidden_projection(hidden)[:, None]
        token = block.anchor
        for row in range(len(hidden)):
            if not draft.room:
                break
            token = draft.draw(scores[row] + selector.predecessor_codebook(token) @ successors[row].T, candidates[row])
