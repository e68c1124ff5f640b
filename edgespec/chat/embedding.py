"""Loading embedders and rerankers, and what they can be asked. docs/embeddings.md describes their members."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.closing import Closing
from edgespec.errors import InputError
from edgespec.models.encoders.head import normalized
from edgespec.models.encoders.model import EncoderModel, load_encoder
from edgespec.models.encoders.texts import Input
from edgespec.models.loading.presets import lasting_name
from edgespec.models.loading.progress import Report, ignore
from edgespec.session.encoding import EncodingEngine, EncodingJob
from edgespec.session.scheduling.worker import Owner


def load_embedder(model: str | os.PathLike[str], *, progress: Report | None = None) -> "Embedder":
    """Load an embedding model, by Hub id or folder."""
    Owner.of_mlx()  # which refuses a forked child
    return Embedder(load_encoder(lasting_name(os.fspath(model)), "embedder", progress or ignore))


def load_reranker(model: str | os.PathLike[str], *, progress: Report | None = None) -> "Reranker":
    """Load a cross-encoder, by Hub id or folder."""
    Owner.of_mlx()
    return Reranker(load_encoder(lasting_name(os.fspath(model)), "reranker", progress or ignore))


@dataclass(frozen=True)
class Ranked:
    """A document, by its place among those given, and how well it answers the query."""

    index: int
    score: float


class _Encoder(Closing):
    """Any thread may use one."""

    def __init__(self, model: EncoderModel) -> None:
        self._engine = EncodingEngine(model)
        self.model = model.name
        self.context_length = model.reader.max_tokens

    @property
    def closed(self) -> bool:
        """Whether the weights have been freed."""
        return self._engine.closed

    @property
    def busy(self) -> bool:
        """Whether any input waits to be encoded."""
        return self._engine.busy

    @property
    def weight_bytes(self) -> int:
        """The memory that the model's weights hold."""
        return self._engine.weight_bytes

    def close(self) -> None:
        """Free the weights. Calls that are under way raise `UsageError`."""
        self._engine.close()


class Embedder(_Encoder):
    """Made by `load_embedder`."""

    def __init__(self, model: EncoderModel) -> None:
        super().__init__(model)
        self.dimensions = model.dimensions
        self.prompts = dict(model.declared.prompts)

    def embed(
        self,
        inputs: str | Iterable[Input],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = False,
    ) -> np.ndarray:
        """A row of float32 for each text or list of token ids. One text by itself gives one vector."""
        listed = [inputs] if isinstance(inputs, str) else _listed(inputs, "inputs")
        job = self.submit(
            listed, prompt_name=prompt_name, dimensions=dimensions, normalize=normalize, truncate=truncate
        )
        vectors = self._engine.wait(job)
        return vectors[0] if isinstance(inputs, str) else vectors

    def submit(
        self,
        inputs: Sequence[Input],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = False,
    ) -> EncodingJob[np.ndarray]:
        """Queue what `embed` does, for a model that was loaded on a `Worker`."""
        model = self._engine.model
        if dimensions is not None and not (type(dimensions) is int and 0 < dimensions <= self.dimensions):
            raise InputError(f"dimensions must be from 1 to {self.dimensions:,} for this model, not {dimensions!r}.")
        if prompt_name is not None and prompt_name not in self.prompts:
            known = f"It has {', '.join(self.prompts)}" if self.prompts else "It declares none"
            raise InputError(f"The model has no prompt named {prompt_name!r}. {known}.")
        prompt = model.declared.default_prompt if prompt_name is None else self.prompts[prompt_name]
        texts, prompt_rows = model.reader.singles(inputs, prompt, truncate=truncate), model.reader.prompt_rows(prompt)
        is_unit = normalize or normalized in model.steps[-1:]

        def finish(vectors: np.ndarray) -> np.ndarray:
            return normalized(vectors[:, :dimensions]) if is_unit else vectors[:, :dimensions]

        return self._engine.submit(texts, [prompt_rows if isinstance(each, str) else 0 for each in inputs], finish)


class Reranker(_Encoder):
    """Made by `load_reranker`."""

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """The documents, best first. Those with equal scores keep their order."""
        return self._engine.wait(self.submit(query, _listed(documents, "documents"), top_n=top_n, truncate=truncate))

    def submit(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = False
    ) -> EncodingJob[list[Ranked]]:
        """Queue what `rerank` does, for a model that was loaded on a `Worker`."""
        model = self._engine.model
        if not all(isinstance(text, str) for text in (query, *documents)):
            raise InputError("The query and each document must be a text.")
        if top_n is not None and not (type(top_n) is int and top_n > 0):
            raise InputError(f"top_n must be a whole number of 1 or more, not {top_n!r}.")
        texts = model.reader.pairs(model.declared.default_prompt + query, documents, truncate=truncate)

        def finish(scores: np.ndarray) -> list[Ranked]:
            ranked = [Ranked(index, score) for index, score in enumerate(scores[:, 0].tolist())]
            return sorted(ranked, key=lambda each: -each.score)[:top_n]

        return self._engine.submit(texts, [0] * len(texts), finish)


def _listed(items: Iterable[Input], name: str) -> list:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InputError(f"The {name} must be a list of texts, not {type(items).__name__}.")
    return list(items)
