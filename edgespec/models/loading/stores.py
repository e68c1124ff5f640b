"""Where models lie on disk: in the Hugging Face cache, and in LM Studio's folder."""

import contextlib
import json
import os
from pathlib import Path

# Whose files a model is, as `LocalModel.source` says.
HUB, LM_STUDIO, OLLAMA, FOLDER = "Hugging Face", "LM Studio", "Ollama", "folder"

_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def repository(name: str) -> Path:
    """The cache's folder for every revision of a model."""
    return hub_cache() / f"models--{name.replace('/', '--')}"


def cached_names() -> list[str]:
    return sorted(entry.name.removeprefix("models--").replace("--", "/") for entry in hub_cache().glob("models--*"))


def revisions(name: str) -> list[Path]:
    """That of `main`, and then earlier ones, newest first. Any program that asks the Hub for a file may move `main`."""
    folder = repository(name)
    try:
        refs = {ref: ref.read_text().strip() for ref in (folder / "refs").rglob("*") if ref.is_file()}
        main = refs.get(folder / "refs" / "main")
        other_branches = set(refs.values()) - {main}
        found = list(folder.glob("snapshots/*/"))
        found.sort(key=lambda snapshot: (snapshot.name == main, snapshot.stat().st_mtime), reverse=True)
    except (OSError, ValueError):
        return []
    return [snapshot for snapshot in found if snapshot.name not in other_branches]


def snapshots(name: str) -> list[Path]:
    """The revisions that have a config.json."""
    return [snapshot for snapshot in revisions(name) if os.path.isfile(snapshot / "config.json")]  # noqa: PTH113 (Path's may raise)


def files_under(folder: Path) -> list[Path]:
    """At any depth, without those that cannot be reached."""
    return list(filter(os.path.isfile, (Path(root, name) for root, _, names in os.walk(folder) for name in names)))


def cached_folder(name: str) -> Path | None:
    """The snapshot to load, if any has all its weights."""
    weighted = [snapshot for snapshot in snapshots(name) if has_weights(snapshot)]
    return next(iter([*filter(has_vocabulary, weighted), *weighted]), None)


def has_weights(folder: Path) -> bool:
    """Whether every file of weights is there. They are downloaded last."""
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := [file for file in folder.glob(pattern) if file.is_file()]:
            shards = [file.stem.rpartition("-of-")[2] for file in files if "-of-" in file.stem]
            return all(not total.isdecimal() or len(shards) >= int(total) for total in shards)
    return False


def has_vocabulary(folder: Path) -> bool:
    return any(file.is_file() for pattern in _VOCABULARIES for file in folder.glob(pattern))


def lm_studio_folders() -> dict[str, Path]:
    """By Hub id, which is how LM Studio files them. Those of GGUF files are among them."""
    root = _lm_studio_root()
    return {f"{folder.parent.name}/{folder.name}": folder for folder in sorted(root.glob("*/*/"))}


def _lm_studio_root() -> Path:
    home = Path.home() / ".lmstudio"
    if not home.exists():
        home = Path.home() / ".cache" / "lm-studio"  # where its early versions began
    with contextlib.suppress(OSError, ValueError):
        home = Path((Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip() or home)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"] or home / "models")
    return home / "models"


def remove_partial_files(name: str) -> bool:
    """Delete what interrupted downloads left of a model. Returns whether another is still at work on it.

    The Hub's library names a partial file anew at each try, so it never takes one up again.
    """
    from filelock import FileLock, Timeout

    folder, is_busy = repository(name), False
    locks = hub_cache() / ".locks" / folder.name
    for partial in folder.glob("blobs/*.incomplete"):
        try:
            with FileLock(locks / f"{partial.name.partition('.')[0]}.lock", blocking=False, mode=0o664):
                partial.unlink(missing_ok=True)
        except Timeout:
            is_busy = True
        except OSError:
            continue  # another user's, in a shared cache
    return is_busy
