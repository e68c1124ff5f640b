"""Asking the Hub about a model, and explaining its refusals."""

from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from edgespec.errors import ModelError, cause_of
from edgespec.models.loading.names import gguf_refusal, suggestion

PATIENCE_SECONDS = 20

# No *.py: code that ships with a model is never run.
_SMALL = ("*.json", "*.txt", "*.jinja", "*.tiktoken", "tokenizer.model", "tiktoken.model")
_SIDE_HEADS = ("mtp*.safetensors",)
_MODULES = ("[0-9]*_*/config.json", "[0-9]*_Dense/model.safetensors")  # of those that modules.json lists

Sizes = dict[str, int]  # of files, by path


@dataclass(frozen=True)
class Listing:
    """The files that edgespec reads of one revision."""

    commit: str
    small: Sizes
    weights: Sizes
    config: dict[str, Any]  # the Hub's digest of config.json, with the chat template


def listing(name: str, revision: str | None = None, *, pickled: bool) -> Listing:
    """Without `pickled`, only safetensors count as weights."""
    api = HfApi(endpoint=constants.ENDPOINT)
    try:
        info = api.model_info(name, revision=revision, files_metadata=True, timeout=PATIENCE_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if not any(sizes.values()):  # a mirror may leave them out
            tree = api.list_repo_tree(name, revision=info.sha, recursive=True)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    except Exception as error:
        raise explained(name, error) from error
    top = {path: size for path, size in sizes.items() if "/" not in path}
    weights = _matching(top, "model*.safetensors") or (_matching(top, "pytorch_model*.bin") if pickled else {})
    if not weights and _matching(sizes, "*.gguf"):
        raise gguf_refusal(name)
    if not weights or "config.json" not in top:
        raise ModelError(f"{name} has no config.json with safetensors weights. Choose an MLX or Transformers model.")
    small = _matching(top, *_SMALL) | (_matching(sizes, *_MODULES) if "modules.json" in top else {})
    return Listing(str(info.sha), small, _matching(sizes, *_SIDE_HEADS) | weights, info.config or {})


def explained(name: str, error: Exception) -> ModelError:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if isinstance(error, HfHubHTTPError) and status == 429:
        return rate_limited(error.response.headers)
    if isinstance(error, GatedRepoError):
        return ModelError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.")
    if status in (401, 403, 404) and "/" not in name:
        advice = suggestion(name) or " Give its Hub id, as owner/name; `edgespec models` lists what is here."
        return ModelError(f"No folder or model on disk is named {name}.{advice}")
    if status in (401, 403, 404):
        advice = suggestion(name) or " Check the name, or run `hf auth login` if it is private."
        return ModelError(f"{name} is not a folder, and the Hub has no such model that you may read.{advice}")
    return ModelError(f"{name} could not be downloaded ({cause_of(error)}). Check the network and disk space.")


def rate_limited(headers: Any) -> ModelError:
    limit = parse_ratelimit_headers(headers)
    seconds = str(limit.reset_in_seconds) if limit else headers.get("retry-after", "")
    wait = f"{seconds} seconds" if seconds.isdecimal() else "a few minutes"
    return ModelError(
        f"The Hub has had too many requests from here. Wait {wait}, or log in with `hf auth login` for a higher limit."
    )


def _matching(sizes: Sizes, *patterns: str) -> Sizes:
    return {path: size for path, size in sizes.items() if any(fnmatch(path, pattern) for pattern in patterns)}
