"""Which of the files in a model's folder count, whatever else lies there."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgespec.errors import ModelError
from edgespec.models.loading.gguf.folder import part_links
from edgespec.models.loading.hub import read_config
from edgespec.notices import notice_once

_GENERATION, _TEMPLATE = "generation_config.json", "chat_template.jinja"


def weight_files(folder: Path) -> list[Path]:
    """A GGUF file's parts, or the safetensors files that the index names.

    Conversions often keep the index of their source, which names none of theirs.
    """
    if parts := part_links(folder):
        return parts
    found = sorted(folder.glob("model*.safetensors"))
    index = _optional(folder, "model.safetensors.index.json").get("weight_map")
    named = set(map(str, index.values())) if isinstance(index, dict) else set()
    return [file for file in found if file.name in named] or found


def generation_config(folder: Path) -> dict[str, Any]:
    return _optional(folder, _GENERATION)


@contextlib.contextmanager
def tidied(folder: Path) -> Iterator[Path]:
    """A folder of links to the files that count. mlx-lm takes a path for a pattern, and reads all that matches it."""
    stray = set(folder.glob("model*.safetensors")) - set(weight_files(folder))
    with tempfile.TemporaryDirectory(prefix="edgespec-") as name:
        view = Path(name)
        for file in set(folder.iterdir()) - stray - {folder / _GENERATION}:
            (view / file.name).symlink_to(file.absolute())
        (view / _GENERATION).write_text(json.dumps(generation_config(folder)))
        if template := _processor_template(folder):
            (view / _TEMPLATE).write_text(template, encoding="utf-8")
        yield view


def _processor_template(folder: Path) -> str | None:
    """The chat template of a model that keeps it only where its image processor would look."""
    if _TEMPLATE in {file.name for file in folder.iterdir()}:
        return None
    template = _optional(folder, "chat_template.json").get("chat_template")
    if not isinstance(template, str) or _optional(folder, "tokenizer_config.json").get("chat_template"):
        return None
    return template


def _optional(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).exists():
        return {}
    try:
        return read_config(folder, name)
    except ModelError:
        notice_once(f"{folder / name} does not hold a JSON object, so it is ignored.")
        return {}
