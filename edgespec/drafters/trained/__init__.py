"""Drafters trained to read the target's hidden states."""

from collections.abc import Callable, Mapping
from typing import Any

from edgespec.drafters.protocol import Drafter
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.network import Network
from edgespec.errors import ModelError
from edgespec.models.hub import fetch, read_config
from edgespec.models.model import Model
from edgespec.models.progress import Report

# The first kind that recognises a config takes it.
KINDS: list[tuple[Callable[[Config], bool], Callable[[Config, Model], Network]]] = []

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
        config.unsupported(f"the architecture {config.get('speculators_model_type', config.architecture)!r}")
    try:
        network = kind(config, target)
    except ModelError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # a value of the wrong form, such as RoPE's
        config.invalid(f"{type(error).__name__}: {error}")
    network.load(fetch(name, progress), bits)
    return network
