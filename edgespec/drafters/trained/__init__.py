"""Drafters trained to read the target's hidden states."""

from collections.abc import Callable, Mapping
from typing import Any

from edgespec.drafters.protocol import Drafter
from edgespec.drafters.trained.assistant import Assistant, is_assistant
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.dflash import DFlash, block_kind
from edgespec.drafters.trained.dflash2 import DFlash2
from edgespec.drafters.trained.dspark import DSpark
from edgespec.drafters.trained.eagle import Eagle3, is_eagle3
from edgespec.drafters.trained.lilicorr import LiLiCorr
from edgespec.drafters.trained.mtp import MTP, head_files, is_mtp
from edgespec.drafters.trained.network import Network
from edgespec.errors import ModelError
from edgespec.models.hub import fetch, read_config
from edgespec.models.model import Model
from edgespec.models.progress import Report

# The first kind that recognises a config takes it.
KINDS: list[tuple[Callable[[Config], bool], Callable[[Config, Model], Network]]] = [
    (lambda config: block_kind(config) == "dflash", DFlash),
    (lambda config: block_kind(config) == "dflash2", DFlash2),
    (lambda config: block_kind(config) == "dspark", DSpark),
    (lambda config: block_kind(config) == "lilicorr", LiLiCorr),
    (is_eagle3, Eagle3),
    (is_mtp, MTP),
    (is_assistant, Assistant),
]

MARKS = ("speculators_model_type", "dflash_config", "draft_vocab_size", "target_layer_ids")
ARCHITECTURES = ("eagle", "medusa", "dflash", "dspark", "draftmodel", "speculator")


def is_trained(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a trained drafter, supported or not, rather than of an ordinary model."""
    found = Config(config)
    return (
        any(recognises(found) for recognises, _ in KINDS)
        or any(key in found for key in MARKS)
        or any(word in found.architecture.lower() for word in ARCHITECTURES)
    )


def load_trained(name: str, target: Model, *, bits: int | None, progress: Report) -> Drafter:
    """Load a folder or Hub id. One that does not fit the target is refused before its weights are fetched."""
    config = Config(read_config(fetch(name, progress, weights=False)), name)
    kind = next((kind for recognises, kind in KINDS if recognises(config)), None)
    if kind is None:
        config.unsupported(f"the architecture {block_kind(config) or config.architecture!r}")
    network = _build(kind, config, target)
    network.load(fetch(name, progress), bits)
    return network


def own_head(target: Model, *, bits: int | None) -> Drafter | None:
    """The MTP head in the target's checkpoint or beside it, if there is one."""
    config = Config(target.config, target.name)
    if not head_files(target.folder, config):
        return None
    network = _build(MTP, config, target)
    network.load(target.folder, bits)
    return network


def _build(kind: Callable[[Config, Model], Network], config: Config, target: Model) -> Network:
    try:
        return kind(config, target)
    except ModelError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # a value of the wrong form, such as RoPE's
        config.invalid(f"{type(error).__name__}: {error}")
