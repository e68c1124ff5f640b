"""Asking the Hub about a model, and explaining its refusals."""

from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from edgespec.errors import ModelError, cause_of
from edgespec.models.families import FAMILIES
from edgespec.models.loading.gguf_names import matching_tag, tagged_models
from edgespec.models.loading.names import suggestion

PATIENCE_SECONDS = 20

# No *.py: code that ships with a model is never run.
_SMALL = ("*.json", "*.txt", "*.jinja", "*.tiktoken", "tokenizer.model", "tiktoken.model")
_SIDE_HEADS = ("mtp*.safetensors",)
_MODULES = ("[0-9]*_*/config.json", "[0-9]*_Dense/model.safetensors")  # of those that modules.json lists
_SIDE_ARCHITECTURES = ("clip", "dflash", "eagle3", "gemma4-assistant")  # of GGUFs that lie beside a model's

Sizes = dict[str, int]  # of files, by path


@dataclass(frozen=True)
class Listing:
    """The files that edgespec reads of one revision."""

    commit: str
    small: Sizes
    weights: Sizes
    config: dict[str, Any]  # the Hub's digest of config.json, with the chat template
    tag: str = ""  # if the weights are the parts of a GGUF
    gguf: dict[str, Any] = field(default_factory=dict)  # the Hub's digest of the header of one GGUF among them
    has_checkpoint: bool = True  # whether the repository has one, even if a GGUF was chosen

    @property
    def unknown_architecture(self) -> str:
        """That of a GGUF which edgespec cannot read, if the Hub tells it. Its digest may be of a side file."""
        named = str(self.gguf.get("architecture") or "")
        is_known = any(named in family.gguf_names for family in FAMILIES.values())
        return "" if is_known or named in _SIDE_ARCHITECTURES else named


def listing(name: str, revision: str | None = None, *, pickled: bool) -> Listing:
    """Without `pickled`, only safetensors count as weights. A GGUF is taken for a tag, or if there are no others."""
    name, _, tag = name.partition(":")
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
    is_checkpoint = bool(weights) and "config.json" in top
    if tag or not is_checkpoint:
        tag, parts = _chosen_gguf(name, sizes, tag)
        return Listing(str(info.sha), {}, parts, {}, tag, info.gguf or {}, is_checkpoint)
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


def _chosen_gguf(name: str, sizes: Sizes, wanted: str) -> tuple[str, Sizes]:
    """Its tag and its parts."""
    models = tagged_models(sizes)
    if not models and wanted:
        raise ModelError(f"{name} has no GGUF model, so it has no {wanted}. Leave out the tag, or choose another.")
    if not models:
        raise ModelError(f"{name} has neither a config.json with safetensors weights nor a GGUF model. Choose another.")
    if not (tag := matching_tag(name, models, wanted)):
        raise ModelError(f"{name} has no {wanted}. It has {', '.join(sorted(models))}.")
    if not sizes.keys() >= set(models[tag]):
        raise ModelError(f"The Hub lacks some parts of {name}:{tag}. Choose another quantization.")
    return tag, {path: sizes[path] for path in models[tag]}


def _matching(sizes: Sizes, *patterns: str) -> Sizes:
    return {path: size for path, size in sizes.items() if any(fnmatch(path, pattern) for pattern in patterns)}
