"""What a user's name for a model stands for, and what to say when it stands for none."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from edgespec.errors import ModelError
from edgespec.models.loading.stores import cached_names, has_weights, lm_studio_folders, snapshots

_GGUF_ENDING = re.compile(r"([-_.](gguf|ud|i?q\d\w*|b?f16|f32))*(:.*)?$", re.IGNORECASE)


def full_name(name: str, known: Iterable[str] = ()) -> str:
    """The id that a name stands for, in any case and without its owner: one on disk, or else one of `known`."""
    for names in (_on_disk(), list(known)):
        if name in names:
            return name
        found = sorted({each for each in names if name.lower() in (each.lower(), _short(each).lower())})
        if len(found) > 1:
            raise ModelError(f"{name} may mean {' or '.join(found)}. Give the whole id.")
        if found:
            return found[0]
    return name


def is_hub_id(name: str) -> bool:
    if name in cached_names():  # which spares a start the import of the Hub's client
        return True
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def suggestion(name: str) -> str:
    """A question that names the model on disk with the most similar name, after a space. Empty if none is near."""
    names = {_short(each).lower(): each for each in _on_disk()}
    short = _short(name).lower()
    near = [each for each in names if short in each] or difflib.get_close_matches(short, names, 1, 0.75)
    return f" Did you mean {names[near[0]]}?" if near else ""


def holds_only_gguf(folder: Path) -> bool:
    return any(folder.glob("*.gguf")) and not has_weights(folder)


def is_gguf(file: Path) -> bool:
    """By its first bytes, since Ollama's files have no suffix."""
    try:
        with file.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError:
        return False


def gguf_refusal(name: str) -> ModelError:
    model = _GGUF_ENDING.sub("", _short(name), count=1)
    search = f": search the Hub for “{model} mlx”" if model and not model.startswith("sha256") else ""
    return ModelError(
        f"{name} is in GGUF, llama.cpp's format, which edgespec does not load. "
        f"Get the model's MLX or safetensors version instead{search}."
    )


def _on_disk() -> list[str]:
    studio = [name for name, folder in lm_studio_folders().items() if has_weights(folder) or holds_only_gguf(folder)]
    return [*filter(snapshots, cached_names()), *studio]


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]
