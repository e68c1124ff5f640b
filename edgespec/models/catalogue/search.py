"""Searching the Hub for MLX models."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import constants, get_session, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers

from edgespec.errors import InputError, ModelError, cause_of
from edgespec.models.catalogue.facts import ModelFacts, abilities_of, memory_of
from edgespec.models.loading.pairs import published_drafter
from edgespec.models.loading.remote import PATIENCE_SECONDS, listing, rate_limited

_ASKED, _SHOWN = 50, 12  # each that is shown costs a request for its sizes
_LANGUAGE_TASKS = (None, "text-generation", "image-text-to-text", "any-to-any")


def search_models(words: str) -> list[ModelFacts]:
    """The most downloaded language models for MLX with these words in their ids."""
    if not words.strip():
        raise InputError("Give a word or two of the model's name.")
    query = {"search": " ".join(words.split()), "filter": "mlx", "sort": "downloads", "limit": str(_ASKED)}
    try:
        # `list_models` would wait for minutes, in silence, at a rate limit or a lost connection.
        response = get_session().get(
            f"{constants.ENDPOINT}/api/models", params=query, headers=build_hf_headers(), timeout=PATIENCE_SECONDS
        )
        hf_raise_for_status(response)
        names = [model["id"] for model in response.json() if model.get("pipeline_tag") in _LANGUAGE_TASKS]
    except Exception as error:
        raise _explained(error) from error
    with ThreadPoolExecutor(6) as pool:
        return [facts for facts in pool.map(_facts, names[:_SHOWN]) if facts]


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
    config, weight_bytes = listed.config, sum(listed.weights.values())
    template = config.get("chat_template_jinja") or (config.get("tokenizer_config") or {}).get("chat_template") or ""
    has_processor = any("processor_config" in path for path in listed.small)
    has_head = any(path.startswith("mtp") for path in listed.weights)
    return ModelFacts(
        name=name,
        size_bytes=weight_bytes + sum(listed.small.values()),
        memory_bytes=memory_of(name, weight_bytes),
        abilities=abilities_of(config, str(template), has_tower=has_processor),
        drafter="mtp" if has_head else published_drafter(name, Path(name)) or "",
    )


def _explained(error: Exception) -> ModelError:
    if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
        return rate_limited(error.response.headers)
    return ModelError(f"The Hub could not be searched ({cause_of(error)}). Check the network.")
