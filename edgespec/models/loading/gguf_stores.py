"""Where GGUF models lie on disk: at a path, in the Hugging Face cache, or among LM Studio's and Ollama's."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.errors import ModelError
from edgespec.models.loading import ollama, stores
from edgespec.models.loading.gguf.header import parts_of
from edgespec.models.loading.gguf_names import has_gguf_suffix, tagged_models


@dataclass(frozen=True)
class StoredGguf:
    """A model by its lasting name. `file` is its first part."""

    name: str
    file: Path
    source: str
    manifest: ollama.Manifest | None = None

    @property
    def is_whole(self) -> bool:
        return _has_all_parts(self.file)


def stored_gguf(name: str) -> StoredGguf | None:
    """The model of a lasting name, if that is a GGUF and is on disk. Raises if Ollama's copy cannot be used."""
    if Path(name).is_absolute():
        return StoredGguf(name, Path(name), stores.FOLDER) if is_gguf(Path(name)) else None
    repository, _, tag = name.partition(":")
    if tag and (path := ollama.manifest_paths().get(name)):
        return _in_ollama(name, path)
    found = quantizations(repository).get(tag) if tag else None
    return found if found and found.is_whole else None


def stored_ggufs() -> Iterator[StoredGguf]:
    """Every one that a store holds, whole or not. One whose name means another copy goes by its path."""
    manifests = ollama.manifest_paths()
    taken = set(manifests)
    for repository in repositories():
        for model in _copies(repository):
            yield replace(model, name=str(model.file)) if model.name in taken else model
            taken.add(model.name)
    for name, path in manifests.items():
        with contextlib.suppress(ModelError):  # loading it says what is wrong
            yield _in_ollama(name, path)


def repositories() -> list[str]:
    """The Hub ids under which there may be some."""
    return list(dict.fromkeys([*stores.cached_names(), *stores.lm_studio_folders()]))


def quantizations(repository: str) -> dict[str, StoredGguf]:
    """Those of a repository that are on disk, by tag."""
    found: dict[str, StoredGguf] = {}
    for model in _copies(repository):
        found.setdefault(model.name.partition(":")[2], model)
    return found


def is_gguf(file: Path) -> bool:
    """By its suffix or its first bytes, since Ollama's files have no suffix."""
    with contextlib.suppress(OSError, ValueError):
        if file.is_file():
            if has_gguf_suffix(file.name):
                return True
            with file.open("rb") as stream:
                return stream.read(4) == b"GGUF"
    return False


def models_in(folder: Path) -> list[Path]:
    """A file of each GGUF model in a folder, unless that holds safetensors."""
    if any(folder.glob("*.safetensors")) or stores.has_weights(folder):
        return []
    names = {file.name for file in folder.glob("*") if file.is_file()}
    return [folder / min(names.intersection(parts)) for parts in tagged_models(names).values()]


def lasting_file(file: Path) -> Path:
    """The first part, by its absolute path. A link to a blob is kept, since only the link has the model's name."""
    file = file.parent.resolve() / file.name
    while file.is_symlink() and has_gguf_suffix((target := file.parent / file.readlink()).name):
        if len(parts_of(file)) > 1 and _has_all_parts(file):
            break  # their targets may lie apart
        file = target.parent.resolve() / target.name
    first = parts_of(file)[0]
    return first if first.is_file() else file


def _has_all_parts(file: Path) -> bool:
    return all(map(os.path.isfile, parts_of(file)))


def _copies(repository: str) -> list[StoredGguf]:
    """Whole ones first, and the cache's before LM Studio's."""
    found = _among(repository, stores.revisions(repository), stores.HUB)
    if folder := stores.lm_studio_folders().get(repository):
        found += [model for model in _among(repository, [folder], stores.LM_STUDIO) if model.is_whole]
    return sorted(found, key=lambda model: not model.is_whole)


def _among(repository: str, folders: list[Path], source: str) -> list[StoredGguf]:
    """Each model from the first of the folders that has all of it."""
    found = []
    paths = [str(file.relative_to(folder)) for folder in folders for file in stores.files_under(folder)]
    for tag, parts in tagged_models(paths).items():
        copies = [StoredGguf(f"{repository}:{tag}", folder / parts[0], source) for folder in folders]
        found.append(next((copy for copy in copies if copy.is_whole), copies[0]))
    return found


def _in_ollama(name: str, path: Path) -> StoredGguf:
    manifest = ollama.read_manifest(name, path)
    return StoredGguf(name, manifest.model_file(), stores.OLLAMA, manifest)
