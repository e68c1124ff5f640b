"""What a model is for, as its files say: to chat, to embed or to rerank."""

from pathlib import Path

from edgespec.errors import ModelError
from edgespec.models.loading.hub import config_or_empty
from edgespec.models.loading.recognising import KindName, is_bare_encoder

_CALLED = {"model": "a chat model", "embedder": "an embedding model", "reranker": "a reranking model"}
_USED = {"embedder": "edgespec.load_embedder or /v1/embeddings", "reranker": "edgespec.load_reranker or /v1/rerank"}
_EXAMPLES = {"embedder": "sentence-transformers/all-MiniLM-L6-v2", "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}


def declared_kind(folder: Path) -> KindName:
    """A model that ranks by the logits of "yes" and "no" is a chat model, as is any that declares nothing."""
    config = config_or_empty(folder, "config.json")
    architecture = str(config.get("architectures"))
    if "ForSequenceClassification" in architecture:
        labels = config.get("id2label")
        has_one_score = (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1
        return "reranker" if has_one_score else "model"
    if (folder / "modules.json").is_file():
        if config_or_empty(folder, "config_sentence_transformers.json").get("model_type") != "CrossEncoder":
            return "embedder"
        return "model" if "CausalLM" in architecture else "reranker"
    return "embedder" if is_bare_encoder(config) else "model"


def require_kind(name: str, folder: Path, wanted: KindName) -> None:
    if (kind := declared_kind(folder)) == wanted:
        return
    if kind == "model":
        raise ModelError(
            f"{name} is not {_CALLED[wanted]}, by the files that are here. Choose one that is, such as "
            f"{_EXAMPLES[wanted]}, or get any files that it lacks with `edgespec models pull`."
        )
    raise ModelError(f"{name} is {_CALLED[kind]}, not {_CALLED[wanted]}. Use it through {_USED[kind]}.")
