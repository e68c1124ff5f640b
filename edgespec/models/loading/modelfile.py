"""What an Ollama model's Modelfile adds to its GGUF: a template, a system prompt and parameters."""

import re
from dataclasses import dataclass
from typing import Any

from edgespec.errors import ModelError
from edgespec.models.loading.gguf_summary import TEMPLATE_KEY, Summary
from edgespec.models.loading.ollama import Manifest

_PARAMETERS = {  # and the keys of a GGUF's metadata that they take the place of
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "stop": "edgespec.stop",
}
_UNUSED_LAYERS = {
    "projector": "projector (so it does not see pictures)",
    "messages": "opening messages",
    "draft": "draft model",
}
_BARE_PROMPT = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")  # the template of a model that does not chat


@dataclass(frozen=True)
class Modelfile:
    overrides: dict[str, Any]  # of the GGUF's metadata
    notice: str  # of all that is left out; empty if nothing is


def read_modelfile(manifest: Manifest, summary: Summary) -> Modelfile:
    """Raises if the model needs a template that neither its GGUF nor edgespec has."""
    parameters = manifest.values("params")
    used = {name: value for name, value in parameters.items() if _is_usable(name, value)}
    overrides = {_PARAMETERS[name]: value for name, value in used.items()}
    if system := manifest.text("system"):
        overrides["edgespec.system"] = system
    unused = []
    go_template = manifest.text("template") or manifest.text("prompt")
    renderer = str(manifest.values("config").get("renderer") or "")
    if renderer or not _BARE_PROMPT.fullmatch(go_template):
        if summary.has_template:
            unused.append("template (the GGUF's own is used)")
        else:
            format_name, overrides[TEMPLATE_KEY] = _stand_in(manifest.name, go_template, renderer, summary)
            unused.append(f"template (edgespec's own for {format_name} is used)")
    unused += [name[:40] for name in parameters if name not in used]
    unused += [words for kind, words in _UNUSED_LAYERS.items() if kind in manifest.layers]
    return Modelfile(overrides, f"{manifest.name} runs without Ollama's {', '.join(unused)}." if unused else "")


def _is_usable(name: str, value: object) -> bool:
    if name == "stop":
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return name in _PARAMETERS and type(value) in (int, float)


def _stand_in(name: str, go_template: str, renderer: str, summary: Summary) -> tuple[str, str]:
    from edgespec.models.loading.stand_ins import stand_in_for

    if stand_in := stand_in_for(go_template, renderer, summary.plan.config):
        return stand_in
    raise ModelError(
        f"The GGUF of {name} has no chat template, and only Ollama can run the one that it keeps for it. "
        "Get the model from the Hub, as owner/name:Q4_K_M."
    )
