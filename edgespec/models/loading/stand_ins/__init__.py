"""Chat templates for the models whose GGUF has none, because Ollama keeps theirs in Go, which edgespec cannot run."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple


class StandIn(NamedTuple):
    """A template in Jinja, and the name of its format."""

    name: str
    template: str


@dataclass(frozen=True)
class _Layout:
    """How turns are written, in a format that needs no more than that."""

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


def stand_in_for(go_template: str, renderer: str, config: dict[str, Any]) -> StandIn | None:
    """None for an unknown format. A renderer is code in Ollama, which it uses in place of the template."""
    if renderer in ("gemma4", "gemma4-small", "gemma4-large"):
        is_large = not config.get("hidden_size_per_layer_input")  # which E2B and E4B have
        return StandIn("Gemma 4", f"{{% set closes_thought = {is_large} %}}{_source('gemma4')}")
    if renderer:
        return None
    if "<|start|>" in go_template and "<|channel|>" in go_template:
        return StandIn("Harmony", _source("harmony"))
    return next((StandIn(layout.name, layout.jinja()) for layout in _LAYOUTS if layout.is_in(go_template)), None)


def _source(name: str) -> str:
    return files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")
