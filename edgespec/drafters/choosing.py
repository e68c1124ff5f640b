"""From the names that a user gives to loaded drafters."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from edgespec.drafters.model import ModelDrafter, same_vocabulary
from edgespec.drafters.ngram import NgramDrafter
from edgespec.drafters.on_disk import SUGGESTED, gguf_copy, small_models, suits_suggested
from edgespec.drafters.protocol import Drafter
from edgespec.drafters.trained import check_head, check_trained, has_head, is_trained, load_trained, own_head
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.mtp import is_mtp
from edgespec.drafters.translated.drafter import TranslatedDrafter
from edgespec.errors import InputError, ModelError
from edgespec.models.loading.gguf.folder import gguf_file
from edgespec.models.loading.hub import fetch, read_config
from edgespec.models.loading.pairs import published_drafter
from edgespec.models.loading.presets import preset_for
from edgespec.models.loading.progress import Report
from edgespec.models.model import Model, ModelFiles, check_bits, check_model, load_model, open_model
from edgespec.notices import notice

DraftChoice = str | os.PathLike[str] | Drafter | Sequence[str | os.PathLike[str] | Drafter] | None

_TRAINED_BITS = 4  # of a trained drafter that the user did not name
_MODEL_BITS = 6  # with fewer, a small model loses more in acceptance than it saves in time


def listed(choice: DraftChoice) -> list[str | Drafter]:
    """The distinct drafters asked for, less "none"."""
    items = choice if isinstance(choice, Sequence) and not isinstance(choice, str) else [choice or "none"]
    names = list(dict.fromkeys(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items))
    if "none" in names and len(names) > 1:
        raise InputError("The drafter 'none' cannot be combined with another. Leave one of them out.")
    return [name for name in names if name != "none"]


def load_drafters(choice: DraftChoice, target: Model, bits: int | None, progress: Report) -> dict[str, Drafter]:
    """The drafters by name. A second of one kind gets a number after its name."""
    check_bits("draft_bits", bits)
    drafters: dict[str, Drafter] = {}
    for item in listed(choice):
        for drafter in _load(item, target, bits, progress) if isinstance(item, str) else [item]:
            if all(drafter.identity != other.identity for other in drafters.values()):
                number = sum(drafter.name == other.name for other in drafters.values())
                drafters[f"{drafter.name}{number + 1 if number else ''}"] = drafter
    return drafters


def check_drafter(name: str | Drafter, target: ModelFiles, bits: int | None, progress: Report) -> int:
    """Download what loading a drafter needs, refuse whatever can be known to fail it, and price its weights unread."""
    if not isinstance(name, str) or name == "ngram":
        return 0
    if name == "auto":
        with contextlib.suppress(ModelError):  # the load does without it, and says so
            if paired := _paired(target, progress):
                return check_drafter(paired[0], target, bits or paired[1], progress)
            if on_disk := small_models(target, bits or _bits_beside(target, _MODEL_BITS)):
                return check_drafter(on_disk[0], target, bits, progress)
        return 0
    if name == "mtp":
        return check_head(target, bits=bits or _bits_beside(target, _TRAINED_BITS))
    config = _config_of(name, progress)
    bits = bits or _default_bits(config, target)
    if is_trained(config):
        return check_trained(name, config, target, bits=bits, progress=progress)
    return open_model(name, check_model(name, bits=bits, beside=target.nbytes, progress=progress), bits).nbytes


def _load(name: str, target: Model, bits: int | None, progress: Report) -> list[Drafter]:
    if name == "ngram":
        return [NgramDrafter()]
    if name == "auto":
        return [NgramDrafter(), *_best_known(target, bits, progress)]
    if name == "mtp":
        return [own_head(target, bits=bits or _bits_beside(target, _TRAINED_BITS))]
    return [_load_weights(name, target, bits, progress)]


def _best_known(target: Model, bits: int | None, progress: Report) -> list[Drafter]:
    try:
        if paired := _paired(target, progress):
            name, its_bits = paired
            return _load(name, target, bits or its_bits, progress)
    except ModelError as error:
        notice(f"Drafting with n-grams alone: {error}")
        return []
    return _best_on_disk(target, bits, progress)


def _paired(target: ModelFiles, progress: Report) -> tuple[str, int | None] | None:
    """The drafter that is known to suit a target, and any bits that it has in place of the default."""
    if (preset := preset_for(target.name)) and preset.drafter:
        return preset.drafter, preset.draft_bits
    if has_head(target):
        return "mtp", None
    if name := published_drafter(target.name, target.folder, target.config.get("gguf_name", "")):
        if gguf_file(target.folder) and (copy := gguf_copy(name)):
            return copy, None
        return name, _TRAINED_BITS if is_trained(_config_of(name, progress)) else None
    return None


def _best_on_disk(target: Model, bits: int | None, progress: Report) -> list[Drafter]:
    for name in small_models(target, bits or _bits_beside(target, _MODEL_BITS)):
        try:
            drafter = _load_weights(name, target, bits, progress)
        except ModelError as error:
            notice(f"A small model on disk cannot draft: {error}")
        else:
            if not isinstance(drafter, TranslatedDrafter):  # which has been announced
                notice(f"Drafting with {name}, which is on disk.")
            return [drafter]
    if suits_suggested(target, bits or _bits_beside(target, _MODEL_BITS)):
        notice(f"Drafting with n-grams alone. For more speed, get a small model: edgespec models pull {SUGGESTED}")
    return []


def _config_of(name: str, progress: Report) -> dict[str, Any]:
    return read_config(fetch(name, progress, weights=False))


def _default_bits(config: dict[str, Any], target: ModelFiles) -> int | None:
    if is_trained(config):
        return _bits_beside(target, _TRAINED_BITS) if is_mtp(Config(config)) else None
    return None if "quantization" in config else _bits_beside(target, _MODEL_BITS)


def _bits_beside(target: ModelFiles, bits: int) -> int | None:
    """A 16-bit drafter is too slow beside a quantized target. Quantized checkpoints mostly keep 16-bit MTP heads."""
    return bits if target.bits or "quantization" in target.config else None


def _load_weights(name: str, target: Model, bits: int | None, progress: Report) -> Drafter:
    config = _config_of(name, progress)
    bits = bits or _default_bits(config, target)
    if is_trained(config):
        return load_trained(name, config, target, bits=bits, progress=progress)
    model = load_model(name, bits=bits, target=target, progress=progress)
    drafter: Drafter
    if model.tokenizer is target.tokenizer or same_vocabulary(model.tokenizer, target.tokenizer):
        drafter = ModelDrafter(model, target)
    else:
        drafter = TranslatedDrafter(model, target)
        notice(f"Drafting with {name}, whose tokenizer is not the target's, so its drafts are translated through text.")
    if drafter.size >= 1:
        notice(f"{name} is no smaller than the target, so it will hardly draft unless the draft tokens are fixed.")
    return drafter
