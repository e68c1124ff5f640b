"""The models on disk: listing them, adding one and removing one."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError, ModelError
from edgespec.models.catalogue.facts import ModelFacts, abilities_of, memory_of
from edgespec.models.loading import stores
from edgespec.models.loading.hub import config_or_empty, fetch, outside_cache, read_config
from edgespec.models.loading.kinds import declared_kind
from edgespec.models.loading.names import suggestion
from edgespec.models.loading.pairs import published_drafter
from edgespec.models.loading.presets import default_model, lasting_name
from edgespec.models.loading.progress import Report, ignore
from edgespec.models.loading.recognising import (
    is_bare_encoder,
    is_drafter,
    is_in_mtp_head,
    is_in_tower,
    unsupported_part,
)
from edgespec.storage import remember

_HUB, _LM_STUDIO = "Hugging Face", "LM Studio"


@dataclass(frozen=True, kw_only=True)
class LocalModel(ModelFacts):
    """Its `kind` may also be "drafter", or "partial" for an unfinished download."""

    folder: Path
    source: str = _HUB  # whose folder it lies in: "Hugging Face" or "LM Studio"


def local_models(*, partial: bool = False) -> list[LocalModel]:
    """The models and drafters in the Hugging Face cache and in LM Studio's folder."""
    found = []
    for name in stores.cached_names():
        if folder := stores.cached_folder(name) or next(iter(stores.snapshots(name)), None):
            found.append(_described(name, folder, _HUB))
    whole = {model.name for model in found if model and model.kind != "partial"}
    for name, folder in stores.lm_studio_folders().items():
        if stores.has_weights(folder):
            found.append(_described(str(folder) if name in whole else name, folder, _LM_STUDIO))
    return [model for model in found if model and (partial or model.kind != "partial")]


def local_model(name: str) -> LocalModel:
    """One model on disk, by its whole id or its folder. Outside the Hub's cache, its source is "folder"."""
    own = outside_cache(name)
    folder = own or stores.cached_folder(name)
    if not (folder and (model := _described(name, folder, "folder" if own else _HUB))):
        raise ModelError(f"{name} is not on disk, or is no model that edgespec knows.")
    return model


def pull_model(name: str, *, drafter: bool = True, progress: Report | None = None) -> str:
    """Download a model, or bring it up to date, with the drafter that is published for it. Returns its whole id."""
    name = lasting_name(name)
    folder = outside_cache(name)
    if folder and Path(name).is_absolute():
        raise ModelError(f"{name} is a folder, so there is nothing to pull. Give a Hub id, such as owner/name.")
    folder = folder or _latest(name, progress or ignore)
    if drafter and (paired := published_drafter(name, folder)):
        try:
            fetch(paired, progress or ignore)
        except ModelError as error:
            raise ModelError(f"{name} is on disk, but its drafter is not. {error}") from error
    return name


def removable(name: str) -> LocalModel:
    """The model that `remove_model` would delete. Raises if there is none."""
    name = lasting_name(name)
    model = next((each for each in local_models(partial=True) if name in (each.name, str(each.folder))), None)
    if model and model.source == _LM_STUDIO:
        raise ModelError(f"{name} belongs to LM Studio. Delete it there.")
    if not model and Path(name).is_absolute():
        raise ModelError(f"{name} is not a model that was downloaded, so it is left alone.")
    if not model:
        raise ModelError(f"{name} is not on disk.{suggestion(name) or ' `edgespec models` lists what is.'}")
    return model


def remove_model(name: str) -> None:
    """Delete every revision of one model from the Hugging Face cache. Files that another model shares stay."""
    from huggingface_hub import DeleteCacheStrategy

    name = removable(name).name
    if stores.remove_partial_files(name):
        raise ModelError(f"{name} is being downloaded. Stop that first.")
    folder, nothing = stores.repository(name), frozenset[Path]()
    # Not by `delete_revisions`, which finds a model by its commit, and a copy of a repository has the same one.
    DeleteCacheStrategy(
        expected_freed_size=0,
        repos=frozenset({folder}),
        blobs=nothing,
        refs=nothing,
        snapshots=nothing,
        cache_dir=stores.hub_cache(),
    ).execute()
    if folder.exists():
        raise EdgespecError(f"{folder} could not be deleted. Check its permissions.")
    if default_model() == name:
        remember("defaults", "model", None)  # or the next run would download it again


def _latest(name: str, progress: Report) -> Path:
    """Only a drafter's weights may be pickled, and only its config tells one."""
    from edgespec.models.loading.download import download
    from edgespec.models.loading.remote import listing

    pickled = any(path.endswith(".bin") for path in listing(name, pickled=True).weights)
    if pickled:
        pickled = is_drafter(read_config(download(name, progress, weights=False, pickled=True)))
    folder = download(name, progress, weights=True, pickled=pickled)
    if is_bare_encoder(config_or_empty(folder, "config.json")):
        fetch(name, progress)  # which notes it if the Hub has no pooling for it, since a server never asks
    return folder


def _described(name: str, folder: Path, source: str) -> LocalModel | None:
    """None for what edgespec cannot load."""
    config = config_or_empty(folder, "config.json")
    weights = [file for file in folder.glob("model*.safetensors") if file.is_file()]
    is_whole = stores.has_weights(folder)
    use = declared_kind(folder)
    runs = _generates(config) if use == "model" else not unsupported_part(config, use)
    if not (is_drafter(config) or (runs and (weights or not is_whole))):
        return None
    kind = "partial" if not is_whole else "drafter" if is_drafter(config) else use
    chats = use == "model" and kind != "drafter"
    tensors = _tensor_names(weights) if kind == "model" else []
    has_head = any(map(is_in_mtp_head, tensors)) or any(folder.glob("mtp*"))
    has_tower = any(map(is_in_tower, tensors))
    return LocalModel(
        name=name,
        folder=folder,
        kind=kind,
        source=source,
        size_bytes=_size(stores.repository(name) if source == _HUB else folder),
        memory_bytes=memory_of(name, sum(file.stat().st_size for file in weights)),
        abilities=abilities_of(config, _template(folder), has_tower=has_tower) if chats else (),
        drafter="mtp" if has_head else published_drafter(name, folder) or "",
    )


def _generates(config: dict[str, Any]) -> bool:
    described = f"{config.get('architectures')} {config.get('model_type')}".lower()
    is_bare = bool(config) and "architectures" not in config
    return "causallm" in described or "lmhead" in described or "text_config" in config or is_bare


def _template(folder: Path) -> str:
    with contextlib.suppress(OSError):
        return (folder / "chat_template.jinja").read_text(encoding="utf-8", errors="replace")
    kept = (
        config_or_empty(folder, name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json")
    )
    return str(next(filter(None, kept), ""))


def _tensor_names(files: list[Path]) -> list[str]:
    from safetensors import SafetensorError, safe_open

    names: list[str] = []
    for file in files:
        with contextlib.suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
            names += opened.keys()
    return names


def _size(folder: Path) -> int:
    """Each file counts once, however many links lead to it."""
    sizes = {}
    for root, _, names in os.walk(folder):
        for name in names if Path(root).name != "refs" else ():
            with contextlib.suppress(OSError):
                status = Path(root, name).stat()
                sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())
