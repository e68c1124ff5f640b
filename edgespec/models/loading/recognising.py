"""What a checkpoint holds, as its config and the names of its tensors show."""

import re
from collections.abc import Mapping
from typing import Any

# The values of `model_type` that edgespec embeds with. Only the encoders rerank.
ENCODERS = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")
DECODERS = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")

_DRAFTER_KEYS = ("speculators_model_type", "dflash_config", "draft_vocab_size", "target_layer_ids")
_DRAFTER_WORDS = ("eagle", "medusa", "dflash", "dspark", "lilicorr", "draftmodel", "speculator", "_mtp", "_assistant")
_IN_MTP_HEAD = re.compile(r"(^|\.)(mtp[._]|eh_proj\.)")
_IN_TOWER = re.compile(r"vision[_.]|visual\.|connector\.|multi_modal_projector\.")


def is_drafter(config: Mapping[str, Any]) -> bool:
    """Whether this is the config of a network that cannot answer alone, be it one that edgespec supports or not."""
    described = f"{config.get('architectures')} {config.get('model_type')}".lower()
    has_key = any(config.get(key) is not None for key in _DRAFTER_KEYS)
    return has_key or any(word in described for word in _DRAFTER_WORDS)


def is_bare_encoder(config: Mapping[str, Any]) -> bool:
    """Whether it has no head for any task, as an embedder's network has none."""
    return config.get("model_type") in ENCODERS and str(config.get("architectures")).endswith("Model']")


def is_in_mtp_head(tensor: str) -> bool:
    return bool(_IN_MTP_HEAD.search(tensor))


def is_in_tower(tensor: str) -> bool:
    return bool(_IN_TOWER.search(tensor))
