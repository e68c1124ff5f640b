"""Searching the Hub for models."""

from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import constants, get_session, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers

from edgespec.errors import InputError, ModelError, cause_of
from edgespec.models.catalogue.facts import ModelFacts, abilities_of, memory_of
from edgespec.models.loading.gguf_names import quantization_in
from edgespec.models.loading.pairs import published_drafter
from edgespec.models.loading.recognising import listed_kind, unsupported_part
from edgespec.models.loading.remote import PATIENCE_SECONDS, Listing, listing, rate_limited

_ASKED, _LANGUAGE_MODELS, _GGUFS, _ENCODERS = 50, 12, 6, 6  # each that is shown costs a request for its sizes
_LANGUAGE_TASKS = (None, "text-generation", "image-text-to-text", "any-to-any")
_ENCODER_TASKS = ("feature-extraction", "sentence-similarity", "text-ranking")


def search_models(words: str) -> list[ModelFacts]:
    """The most downloaded with these words in their ids: models for MLX, GGUFs, then embedders and rerankers."""
    if not words.strip():
        raise InputError("Give a word or two of the model's name.")
    names = _names(words, "mlx", _LANGUAGE_TASKS)[:_LANGUAGE_MODELS]
    names += _names(words, "gguf", _LANGUAGE_TASKS)[:_GGUFS]
    names += _names(words, "sentence-transformers", _ENCODER_TASKS)[:_ENCODERS]
    with ThreadPoolExecutor(6) as pool:
        return [facts for facts in pool.map(_facts, dict.fromkeys(names)) if facts]


def _names(words: str, library: str, tasks: tuple[str | None, ...]) -> list[str]:
    query = {"search": " ".join(words.split()), "filter": library, "sort": "downloads", "limit": str(_ASKED)}
    try:
        # `list_models` would wait for minutes, in silence, at a rate limit or a lost connection.
        response = get_session().get(
            f"{constants.ENDPOINT}/api/models", params=query, headers=build_hf_headers(), timeout=PATIENCE_SECONDS
        )
        hf_raise_for_status(response)
        return [model["id"] for model in response.json() if model.get("pipeline_tag") in tasks]
    except Exception as error:
        raise _explained(error) from error


def _facts(name: str) -> ModelFacts | None:
    """None for a repository that holds nothing to load, or may not be read."""
    try:
        listed = listing(name, pickled=False)
    except ModelError as error:
        cause = error.__cause__
        is_refused = isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404)
        if is_refused or not isinstance(cause, Exception):
            return None
        raise _explained(cause) from cause
    if listed.tag:
        return _gguf_facts(name, listed)
    config, weight_bytes = listed.config, sum(listed.weights.values())
    size_bytes, kind = weight_bytes + sum(listed.small.values()), listed_kind(config, listed.small)
    if kind != "model":
        facts = ModelFacts(name=name, kind=kind, size_bytes=size_bytes, memory_bytes=weight_bytes)
        return None if unsupported_part(config, kind) else facts
    if "modules.json" in listed.small:  # an embedder that was converted without its pooling
        return None
    template = config.get("chat_template_jinja") or (config.get("tokenizer_config") or {}).get("chat_template") or ""
    has_processor = any("processor_config" in path for path in listed.small)
    has_head = any(path.startswith("mtp") for path in listed.weights)
    return ModelFacts(
        name=name,
        size_bytes=size_bytes,
        memory_bytes=memory_of(name, weight_bytes),
        abilities=abilities_of(config, str(template), has_tower=has_processor),
        drafter="mtp" if has_head else published_drafter(name) or "",
    )


def _gguf_facts(name: str, listed: Listing) -> ModelFacts | None:
    """Of the quantization that the name without a tag would get."""
    if listed.unknown_architecture:
        return None
    size = sum(listed.weights.values())
    return ModelFacts(
        name=f"{name}:{listed.tag}",
        size_bytes=size,
        memory_bytes=size,
        abilities=abilities_of({}, str(listed.gguf.get("chat_template")), has_tower=False),
        drafter=published_drafter(name) or "",
        quantization=quantization_in(listed.tag),
    )


def _explained(error: Exception) -> ModelError:
    if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
        return rate_limited(error.response.headers)
    return ModelError(f"The Hub could not be searched ({cause_of(error)}). Check the network.")
