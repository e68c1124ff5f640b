"""Ollama's `/api/embed`, and the older `/api/embeddings`, which some clients still use."""

import time

import numpy as np
from pydantic import Field, PrivateAttr

from edgespec.chat.embedding import Embedder
from edgespec.server.dialects.embeddings import EncodingBody, Inputs
from edgespec.server.dialects.ollama import KeepAlive
from edgespec.server.dialects.ollama_writer import nanoseconds
from edgespec.server.dialects.writing import Json
from edgespec.session.encoding import EncodingJob


class OllamaEncodingBody(EncodingBody):
    """One with no text only loads the model."""

    KIND = "embedder"

    keep_alive: KeepAlive = None


class EmbedBody(OllamaEncodingBody):
    """Its vectors have a length of 1, whatever the model declares."""

    input: Inputs = Field(default_factory=list)
    dimensions: int = 0  # for all
    _started: float = PrivateAttr(default_factory=time.monotonic)
    _loaded: float = PrivateAttr(0.0)

    def submit(self, model: Embedder) -> EncodingJob[np.ndarray]:
        self._loaded, inputs = time.monotonic(), [] if self.input == [""] else self.input
        return model.submit(inputs, dimensions=self.dimensions or None, normalize=True, truncate=self.truncate)

    def answer(self, model: str, result: np.ndarray, tokens: int) -> Json:
        return {
            "model": model,
            "embeddings": result.tolist(),
            "total_duration": nanoseconds(time.monotonic() - self._started),
            "load_duration": nanoseconds(self._loaded - self._started),
            "prompt_eval_count": tokens,
        }


class OlderEmbedBody(OllamaEncodingBody):
    prompt: str = ""

    def submit(self, model: Embedder) -> EncodingJob[np.ndarray]:
        return model.submit([self.prompt] if self.prompt else [], truncate=self.truncate)

    def answer(self, model: str, result: np.ndarray, tokens: int) -> Json:
        return {"embedding": result.ravel().tolist()}
