"""OpenAI's embeddings, and reranking as Cohere and Jina spell it."""

import base64
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from edgespec.chat.embedding import Embedder, Ranked, Reranker
from edgespec.server.dialects.reading import Fields
from edgespec.server.dialects.writing import Json
from edgespec.server.failures import unsupported
from edgespec.session.encoding import EncodingJob

# Parameters of vLLM, Cohere and Voyage that change an answer, and what to send in their place.
_OTHER_SERVERS = {
    **dict.fromkeys(("truncate_prompt_tokens", "max_tokens_per_doc", "truncation"), "send truncate."),
    "input_type": "send prompt_name.",
    "output_dimension": "send dimensions.",
    "rank_fields": "send each document as one text.",
}


def _listed_inputs(given: Any) -> Any:
    """A text, or a list of token ids, may stand for a list of one."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    return [given] if is_one else given


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


Inputs = Annotated[list[Any], BeforeValidator(_listed_inputs)]  # which the embedder checks


class EncodingBody(Fields):
    """The body of a request to an embedder or a reranker. Neither of its methods runs on the event loop."""

    KIND: ClassVar[str]  # of the model

    model: str = ""
    truncate: bool = False

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, reason in _OTHER_SERVERS.items():
            if (self.model_extra or {}).get(name):
                raise unsupported(name, reason)
        return self

    @abstractmethod
    def submit(self, model: Any) -> EncodingJob[Any]: ...

    @abstractmethod
    def answer(self, model: str, result: Any, tokens: int) -> Json:
        """From the model's public name, the job's result and the tokens that were read."""


class EmbeddingsBody(EncodingBody):
    KIND = "embedder"

    input: Annotated[Inputs, Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    normalize: bool = False

    def submit(self, model: Embedder) -> EncodingJob[np.ndarray]:
        return model.submit(
            self.input,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            normalize=self.normalize,
            truncate=self.truncate,
        )

    def answer(self, model: str, result: np.ndarray, tokens: int) -> Json:
        data = [{"object": "embedding", "index": i, "embedding": self._spelled(each)} for i, each in enumerate(result)]
        return {"object": "list", "model": model, "data": data, "usage": _usage(tokens)}

    def _spelled(self, vector: np.ndarray) -> list[float] | str:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class RerankBody(EncodingBody):
    KIND = "reranker"

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]]
    top_n: int | None = None
    return_documents: bool = False

    def submit(self, model: Reranker) -> EncodingJob[list[Ranked]]:
        return model.submit(self.query, self.documents, top_n=self.top_n, truncate=self.truncate)

    def answer(self, model: str, result: list[Ranked], tokens: int) -> Json:
        results: list[Json] = [{"index": each.index, "relevance_score": each.score} for each in result]
        if self.return_documents:
            results = [each | {"document": {"text": self.documents[each["index"]]}} for each in results]
        return {"object": "list", "model": model, "results": results, "usage": _usage(tokens)}


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
