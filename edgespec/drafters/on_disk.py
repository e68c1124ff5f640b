"""Which of the models on disk could draft for a target."""

import contextlib
import re
from pathlib import Path

from edgespec.errors import ModelError
from edgespec.models.catalogue.local import LocalModel, local_models
from edgespec.models.loading.hub import read_config, with_text_config
from edgespec.models.model import ModelFiles, loaded_bytes
from edgespec.models.vision.vision import tower_bytes

SUGGESTED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SUGGESTED_WEIGHTS = 135_000_000

# The most that a draft model may weigh, as a share of the target. One of its family is right more often.
_MOST_IN_FAMILY, _MOST_OTHERWISE = 0.4, 0.2
_LEAST_BYTES, _MOST_BYTES = 30_000_000, 2_000_000_000  # anything smaller was made for tests, and has learnt nothing


def small_models(target: ModelFiles, bits: int | None) -> list[str]:
    """Those that suit, if loaded at `bits`; the likeliest to pay first."""
    ranked = []
    if target.nbytes * _MOST_IN_FAMILY < _LEAST_BYTES:
        return []
    for local in local_models():
        with contextlib.suppress(ModelError):  # a damaged one is reported when someone asks for it
            if local.kind == "model" and (rank := _rank(local, target, bits)):
                ranked.append((rank, local.name))
    return [name for _, name in sorted(ranked)]


def suits_suggested(target: ModelFiles, bits: int | None) -> bool:
    return _SUGGESTED_WEIGHTS * (bits or 16) / 8 <= _MOST_OTHERWISE * target.nbytes


def _rank(local: LocalModel, target: ModelFiles, bits: int | None) -> tuple[float, ...] | None:
    """Lower is better. It reads only the config and the weights' headers."""
    stored = read_config(local.folder)
    config = with_text_config(stored)
    is_alike = all(config.get(key) == target.config.get(key) for key in ("model_type", "vocab_size"))
    is_namesake = _series(local.name) == _series(target.name)
    size = loaded_bytes(local.folder, bits)
    share = _MOST_IN_FAMILY if is_alike or is_namesake else _MOST_OTHERWISE
    if not _LEAST_BYTES <= size <= min(_MOST_BYTES, share * target.nbytes):
        return None
    chats = _has_template(local.folder)
    sees = tower_bytes(local.folder, stored) > 0
    return not is_alike, not is_namesake, chats != target.tokenizer.has_template, sees, size


def _series(name: str) -> str:
    """Such as "qwen", for mlx-community/Qwen3-4B-8bit."""
    return re.split("[^a-z]", Path(name).name.lower())[0]


def _has_template(folder: Path) -> bool:
    return any(folder.glob("chat_template.*")) or "chat_template" in read_config(folder, "tokenizer_config.json")
