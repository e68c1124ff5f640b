"""What a model is for, as its files say: to chat, to embed or to rerank."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from edgespec.errors import ModelError
from edgespec.models.loading.hub import config_or_empty
from edgespec.models.loading.recognising import DECODERS, ENCODERS, is_bare_encoder

KindName = Literal["model", "embedder", "reranker"]  # the first is for chat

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


def listed_kind(config: dict[str, Any], paths: Iterable[str]) -> KindName:
    """As far as the Hub's digest of config.json and the names of the files tell it, before any is fetched."""
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "reranker"
    has_pooling = any(path.endswith("_Pooling/config.json") for path in paths)
    return "embedder" if has_pooling and "model_type" in config else "model"


def require_kind(name: str, folder: Path, wanted: KindName) -> None:
    if (kind := declared_kind(folder)) == wanted:
        return
    if kind == "model":
        raise ModelError(
            f"{name} is not {_CALLED[wanted]}, by the files that are here. Choose one that is, such as "
            f"{_EXAMPLES[wanted]}, or get any files that it lacks with `edgespec models pull`."
        )
    raise ModelError(f"{name} is {_CALLED[kind]}, not {_CALLED[wanted]}. Use it through {_USED[kind]}.")


def unsupported_part(config: dict[str, Any], kind: KindName) -> str:
    """Why edgespec cannot run the embedder or reranker that has this config.json. Empty if it can."""
    family, families = config.get("model_type"), ENCODERS + (DECODERS if kind == "embedder" else ())
    if "AutoModel" in str(config.get("auto_map")):
        return "it needs code of its own, which edgespec never runs"
    if family not in families:
        return f"its type is {family}, and the supported ones are {', '.join(sorted(families))}"
    if family in DECODERS and (config.get("use_bidirectional_attention") or config.get("is_causal") is False):
        return "it is a decoder that attends in both directions"
    if family in ENCODERS and config.get("is_decoder"):
        return "it is an encoder that attends in one direction"
    if (positions := config.get("position_embedding_type") or "absolute") != "absolute":
        return f"its position embeddings are {positions}"
    return ""


def refusal(name: str, part: str) -> ModelError:
    return ModelError(f"edgespec cannot run {name}: {part}. Choose another model.")
