"""What an Ollama model's Modelfile adds to its GGUF: a template, a system prompt and parameters."""

import re
from dataclasses import dataclass
from typing import Any

from edgespec.errors import ModelError
from edgespec.models.loading.ollama import Manifest

TEMPLATE_KEY = "tokenizer.chat_template"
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
class _Layout:
    """How turns are written. Ollama's templates are in Go's language, so one in Jinja is made from this."""

    name: str
    opening: str  # with {} for the role
    closing: str
    assistant: str = "assistant"
    has_system: bool = True

    def is_in(self, go_template: str) -> bool:
        return self.opening.format(self.assistant) in go_template and self.closing.strip() in go_template

    def jinja(self) -> str:
        roles = {"user": "user", "assistant": self.assistant} | ({"system": "system"} if self.has_system else {})
        openings = {role: self.opening.format(word) for role, word in roles.items()}
        return (
            f"{{% set openings = {openings!r} %}}{{% for message in messages %}}"
            + "{% if message.role not in openings %}{{ raise_exception('There is no such role.') }}{% endif %}"
            + f"{{{{ openings[message.role] + message.content + {self.closing!r} }}}}{{% endfor %}}"
            + "{% if add_generation_prompt %}{{ openings.assistant }}{% endif %}"
        )


_LAYOUTS = (
    _Layout("ChatML", "<|im_start|>{}\n", "<|im_end|>\n"),
    _Layout("Gemma", "<start_of_turn>{}\n", "<end_of_turn>\n", assistant="model", has_system=False),
    _Layout("Llama 3", "<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
)


@dataclass(frozen=True)
class Modelfile:
    overrides: dict[str, Any]  # of the GGUF's metadata
    notice: str  # of all that is left out; empty if nothing is


def read_modelfile(manifest: Manifest, *, has_template: bool) -> Modelfile:
    """Raises if the model needs a template that neither its GGUF nor edgespec has."""
    parameters = manifest.values("params")
    used = {name: value for name, value in parameters.items() if _is_usable(name, value)}
    overrides = {_PARAMETERS[name]: value for name, value in used.items()}
    if system := manifest.text("system"):
        overrides["edgespec.system"] = system
    unused = []
    go_template = manifest.text("template") or manifest.text("prompt")
    if not _BARE_PROMPT.fullmatch(go_template) or manifest.values("config").get("renderer"):
        if has_template:
            unused.append("template (the GGUF's own is used)")
        else:
            layout = _layout_of(manifest.name, go_template)
            overrides[TEMPLATE_KEY] = layout.jinja()
            unused.append(f"template (a plain one for {layout.name} is used)")
    unused += [name[:40] for name in parameters if name not in used]
    unused += [words for kind, words in _UNUSED_LAYERS.items() if kind in manifest.layers]
    return Modelfile(overrides, f"{manifest.name} runs without Ollama's {', '.join(unused)}." if unused else "")


def _is_usable(name: str, value: object) -> bool:
    if name == "stop":
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return name in _PARAMETERS and type(value) in (int, float)


def _layout_of(name: str, go_template: str) -> _Layout:
    if layout := next((layout for layout in _LAYOUTS if layout.is_in(go_template)), None):
        return layout
    raise ModelError(
        f"The GGUF of {name} has no chat template, and only Ollama can run the one that it keeps for it. "
        "Get the model from the Hub, as owner/name:Q4_K_M."
    )
