"""A language model as the network of an embedder."""

from collections.abc import Generator, Sequence

import mlx.core as mx
import numpy as np

from edgespec.models.encoders.head import by_text
from edgespec.models.encoders.protocol import Text
from edgespec.models.model import Model
from edgespec.models.protocols import FINAL, Rows


class DecoderNetwork:
    """Short texts share a pass. A long one is alone in its batch, and is read in chunks as a prompt is."""

    def __init__(self, model: Model) -> None:
        self._runner = model.runner
        self.nbytes, self.vocabulary, self.width = model.nbytes, model.width, model.hidden_size
        self.max_tokens, self.batch_rows = model.max_context, model.prompt_step

    def bytes_for(self, texts: Sequence[Text]) -> int:
        empty = self._runner.new_cache()
        return sum(empty.bytes_for(len(text.ids)) + 3 * 4 * self.width * len(text.ids) for text in texts)

    def run(self, texts: Sequence[Text]) -> Generator[None, None, list[np.ndarray]]:
        caches, chunks = [self._runner.new_cache() for _ in texts], []
        for start in range(0, len(texts[0].ids), self.batch_rows):
            batch = [
                Rows(mx.array(text.ids[start : start + self.batch_rows]), cache, 0, prefill=len(texts) == 1)
                for text, cache in zip(texts, caches, strict=True)
            ]
            hidden = self._runner.run(batch, [FINAL]).features
            assert isinstance(hidden, mx.array)
            mx.eval(hidden, [cache.arrays() for cache in caches])
            chunks.append(hidden)
            yield
        return by_text(mx.concatenate(chunks), [len(text.ids) for text in texts])
