"""What can be told of a model without loading it."""

import re
from dataclasses import dataclass
from typing import Any

from edgespec.models.families import family_named
from edgespec.models.loading.presets import preset_for
from edgespec.models.machine import Fit, fit_of

_THINKS = re.compile(r"enable_thinking|reasoning_effort|[<\[◁][|\w:]*think|<\|channel\|>analysis", re.IGNORECASE)
_READS_TOOLS = re.compile(r"\{[{%][^}]*?\b(xml_)?tools\b")


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What is known of a model without loading it.

    `size_bytes` is on disk or to download. `memory_bytes` is an estimate for the weights, as they would load.
    """

    name: str
    size_bytes: int
    kind: str = "model"  # for chat, or "embedder" or "reranker"
    memory_bytes: int = 0
    abilities: tuple[str, ...] = ()  # of "thinks", "calls tools" and "sees"
    drafter: str = ""  # the Hub id of one that is published for it, or "mtp" for a head of its own
    quantization: str = ""  # of a GGUF, such as "Q4_K_M" or "F16"

    @property
    def fit(self) -> Fit:
        """Whether the weights suit this machine's memory: "fits", "tight" or "too big"."""
        return fit_of(self.memory_bytes)


def abilities_of(config: dict[str, Any], template: str, *, has_tower: bool) -> tuple[str, ...]:
    able = {
        "thinks": _THINKS.search(template),
        "calls tools": _READS_TOOLS.search(template),
        "sees": has_tower and family_named(config.get("model_type")).vision,
    }
    return tuple(ability for ability, found in able.items() if found)


def memory_of(name: str, weight_bytes: int) -> int:
    """A preset may be quantized as it loads, and has its drafter beside it."""
    return preset.memory_bytes if (preset := preset_for(name)) else weight_bytes
